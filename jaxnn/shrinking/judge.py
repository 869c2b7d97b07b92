"""The metric of a saved file, and how far its difference from the source's is noise."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxnn.data.datasets.dataset import Dataset
from jaxnn.data.kinds import ARRAYS
from jaxnn.errors import Error, note, require
from jaxnn.net import Net
from jaxnn.shrinking.examples import Examples
from jaxnn.tasks import agreement, evaluation
from jaxnn.tasks.description import describe
from jaxnn.tasks.prediction import Predictor
from jaxnn.tasks.task import Figure

_RESAMPLES = 200
_DEVIATIONS = 1.96
Score = dict[str, Any]
"""The task's "figures", and as "resampled" the one that counts on each resample of the examples."""


class Comparison(NamedTuple):
    """A margin is half of the 95% interval, by the bootstrap."""

    figures: dict[str, float]
    margin: float
    drop: float
    """From the source, in points."""
    drop_margin: float


def shown(figures: Mapping[str, float]) -> dict[str, Figure]:
    return evaluation.figures_in(dict(figures)) or agreement.FIGURES


def limited(figures: Mapping[str, float]) -> tuple[str, Figure]:
    """The figure whose drop counts."""
    return [pair for pair in shown(figures).items() if pair[1].point][-1]


def compare(score: Score, source: Score, count: int) -> Comparison:
    """No margin is below one example's worth, though two models may agree on all of them."""
    key, figure = limited(score["figures"])
    ours, theirs = (figure.merit(each["figures"][key]) for each in (score, source))
    differences, point = np.subtract(score["resampled"], source["resampled"]), figure.point or 1
    return Comparison(
        score["figures"],
        _DEVIATIONS * float(np.std(score["resampled"])),
        (theirs - ours) / point,
        max(_DEVIATIONS * float(differences.std()), 1 / count) / point,
    )


class Judge:
    """Measures by the task's metric, or else by agreement with the source.

    Attributes:
        task: "arrays" if the inputs are that, or if nothing tells what the outputs mean.
        in_runtime: Whether the format's own runtime computes the answers.
    """

    def __init__(self, source: Net, examples: Examples) -> None:
        self._has_labels, self.task = examples.has_labels, examples.training.reading.task
        self._takes_arrays = examples.choosing.files == ARRAYS
        self.in_runtime = source.graph.dialect.runtime.installed() and not self._takes_arrays
        try:
            self._reference = self._predictor(source)
            self._reference(examples.choosing.examples[0][0])
        except Error as error:
            if not self.in_runtime:
                raise
            note(f"jaxnn computes the answers, and not the runtime: {error}")
            self.in_runtime = False
            self._reference = self._predictor(source)

    def _predictor(self, net: Net) -> Predictor:
        if self._takes_arrays:
            return Predictor(net)
        net = describe(net, task="arrays") if self.task == "arrays" else net
        predictor = evaluation.predictor_for(net, None, runtime=self.in_runtime)
        task = (reading := predictor.reading()).task
        require(task == self.task, f"its outputs look like those of {task}, and not of {self.task}")
        if not self._has_labels:
            predictor = predictor.with_room_for(0)
            predictor.threshold = reading.threshold / 2
        return predictor

    def score(self, net: Net, dataset: Dataset) -> Score:
        predictor, paths = self._predictor(net), [path for path, _ in dataset.examples]
        if self._has_labels:
            report = evaluation.examine(predictor, dataset)
        else:
            report = agreement.measure(predictor, self._reference, paths)
        rng = np.random.default_rng(0)  # All candidates get the same resamples.
        resamples = (rng.integers(len(paths), size=len(paths)) for _ in range(_RESAMPLES))
        figures = {key: report[key] for key in shown(report)}
        return {"figures": figures, "resampled": list(map(report["resampled"], resamples))}
