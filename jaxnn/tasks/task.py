"""All that jaxnn knows of one kind of model is one record, in a module of that task's own."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxnn.data.datasets import Reader
from jaxnn.data.datasets.dataset import Dataset
from jaxnn.image import Placement
from jaxnn.tasks.readings.reading import Evidence, Outputs, Reading, Size
from jaxnn.tasks.results import Prediction

Report = dict[str, Any]


class Outcome(NamedTuple):
    """What a model gave for one input of some size, in which a photo had some place."""

    outputs: Outputs
    reading: Reading
    size: Size
    placement: Placement


class Sheet(NamedTuple):
    """What a task needs to report on one input."""

    labels: Sequence[str]
    outputs: Sequence[str]
    top: int
    """How many classes to list."""
    photo: np.ndarray | None
    save: Callable[[str, Any], str]
    """Writes a picture or a list of arrays under a name with some ending, and gives the path."""

    def scored(self, index: int, score: Any) -> Report:
        label = self.labels[index] or None if 0 <= index < len(self.labels) else None
        return {"class": int(index), "label": label, "score": finite(score)}


class Figure(NamedTuple):
    title: str
    format: str = "{:.3f}"
    lower_is_better: bool = False
    point: float | None = 0.01
    """The unit of `max_drop`. That limits the last figure with a unit, for which `measure` also
    gives a `metrics.Resampled` under "resampled"."""

    def merit(self, value: float) -> float:
        """Higher is better. A rate of errors becomes one of successes."""
        return 1 - value if self.lower_is_better else value


def listed(report: Report) -> Iterator[str]:
    """A line for each item that `Sheet.scored` began, and for each plain value."""
    for key, value in report.items():
        if not isinstance(value, list | dict):
            yield f"{key} {value}"
        elif not value:
            yield "nothing found"
        for item in value if isinstance(value, list) else ():
            if isinstance(item, dict) and "class" in item:
                name = item["label"] or f"class {item['class']}"
                score = np.nan if item["score"] is None else item["score"]
                yield f"{score:7.4f}  {name}  {item.get('box', '')}".rstrip()


@dataclass(frozen=True, kw_only=True)
class Task:
    """The first argument of `size`, `result`, `predict`, `measure` and a planner: a `Predictor`."""

    name: str
    families: Sequence[Callable[[Evidence], Iterable[Reading]]] = ()
    """Each gives those of its readings that fit a model."""
    decoders: Sequence[str] = ()
    input: Literal["photo", "image", "any"] = "photo"
    """What its result needs: a photo, at least an array that is an image, or any array."""
    size: Callable[[Any], Size | None] | None = None
    """Its usual one, if a model that declares none turns out to be of this task at that."""
    result: Callable[[Any, Outcome], Prediction] = lambda _, got: Prediction(got.outputs)
    predict: Callable[[Any, np.ndarray], Prediction] | None = None
    """From a photo, in place of `result`, for a task that runs the model in a way of its own."""
    report: Callable[[Prediction, Sheet], Report]
    """What `jaxnn run --json` prints. A picture saved as "out.png" is also a video's frame."""
    lines: Callable[[Report], Iterable[str]] = listed
    """What `jaxnn run` prints of that. It escapes and indents them."""
    dataset: Reader | None = None
    measure: Callable[[Any, Dataset], Report] | None = None
    figures: Mapping[str, Figure] = field(default_factory=dict)
    """By their keys in what `measure` gives. Models are compared by the last."""
    planners: Mapping[str | None, Callable[[Any, Path, Any], Any]] = field(default_factory=dict)
    """For each decoder that can be trained, from a dataset's path and `Settings` to a `Plan`."""


TASKS: dict[str, Task] = {}


def register(*tasks: Task) -> None:
    TASKS.update((task.name, task) for task in tasks)


def finite(x: Any) -> float | None:
    """JSON has no NaN."""
    return float(x) if np.isfinite(x) else None
