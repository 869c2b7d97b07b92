"""Measuring a model on a dataset, by its task's own metric."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxnn.data import datasets
from jaxnn.data.datasets.dataset import Dataset
from jaxnn.data.datasets.pairing import PHOTO_FOLDERS
from jaxnn.data.datasets.splits import SPLITS
from jaxnn.data.kinds import PHOTOS, Files
from jaxnn.errors import Error, quietly, quoted, require
from jaxnn.net import Net
from jaxnn.tasks.prediction import Predictor
from jaxnn.tasks.task import TASKS, Figure, Report, Task

_THRESHOLD, _OVERLAP = 0.001, 0.7
"""A curve of precision needs the weak detections too. These are Ultralytics' settings."""
_MOST_BOXES = 300
"""For each photo, as in Ultralytics, unless one has more than a third as many objects."""
_BY_EXAMPLE = "cases", "charts", "error_name", "resampled"


def predictor_for(
    net: Net, size: Sequence[int] | str | None, *, runtime: bool = False
) -> Predictor:
    limits: Any = {"threshold": _THRESHOLD, "overlap": _OVERLAP, "most_boxes": _MOST_BOXES}
    return Predictor(net, size=size, runtime=runtime, **limits)


def dataset_for(predictor: Predictor, data: Path, split: str) -> Dataset:
    require(split in SPLITS, f"the split must be one of {quoted(SPLITS)}, not {split!r}")
    if not (reader := TASKS[(reading := predictor.reading()).task].dataset):
        source = predictor.net.graph.source
        raise Error(f"{source}: jaxnn has no metric for its task: {reading}")
    try:
        dataset = datasets.read(reader, data, split, predictor.kind.files)
    except Error as error:
        check_kind(predictor, data, error)
        raise
    check_kind(predictor, data, dataset)
    return dataset


def check_kind(predictor: Predictor, data: Path, outcome: Dataset | Error) -> None:
    """After the data were read for a model: refuses them if they are for another task."""
    if isinstance(outcome, Dataset) and not _is_doubtful(outcome):
        return
    own = TASKS[predictor.reading().task], predictor.kind.files
    kinds = own, *((task, PHOTOS) for task in TASKS.values())
    if (other := next((kind for kind in kinds if _fits(*kind, data)), own)) is not own:
        found, needed = (f"{files.noun}s for the task {task.name}" for task, files in (other, own))
        problem = f"is a dataset of {found}, but {predictor.net.graph.source} takes {needed}"
        raise Error(f"{data}: {problem}" + (f" ({outcome})" if isinstance(outcome, Error) else ""))


def _fits(task: Task, files: Files, data: Path) -> bool:
    with suppress(Error), quietly():
        if task.dataset:
            dataset = datasets.read(task.dataset, data, "val", files)
            return dataset.examples[0][1] is not None and not _is_doubtful(dataset)
    return False


def _is_doubtful(dataset: Dataset) -> bool:
    """Nearly any dataset can be read as a folder for each class, such as `images` and `masks`."""
    path, truth = dataset.examples[0]
    if not (isinstance(truth, int) or (isinstance(truth, str) and truth in path.parts)):
        return False
    names = {(y if isinstance(y, str) else dataset.names[y]).lower() for _, y in dataset.examples}
    return len(names) < 2 or not names.isdisjoint(PHOTO_FOLDERS)


def measure(predictor: Predictor, dataset: Dataset) -> Report:
    return as_data(examine(predictor, dataset))


def as_data(report: Report) -> Report:
    return {key: value for key, value in report.items() if key not in _BY_EXAMPLE}


def examine(predictor: Predictor, dataset: Dataset) -> Report:
    """The figures, with what the page and `shrink` need of each example."""
    task = TASKS[predictor.reading().task]
    assert task.measure
    return {"photos": len(dataset.examples), **task.measure(predictor, dataset)}


def figures_in(*reports: Report) -> dict[str, Figure]:
    known = (item for task in TASKS.values() for item in task.figures.items())
    return {key: figure for key, figure in known if any(key in report for report in reports)}


def score(report: Report) -> float:
    """The figure by which to compare two reports."""
    key, figure = figures_in(report).popitem()
    return figure.merit(report[key])


def figures(report: Report) -> dict[str, str]:
    """As they are shown, by title."""
    return {x.title: x.format.format(report[key]) for key, x in figures_in(report).items()}


def headline(report: Report, when: str) -> str:
    """Such as "box mAP50 after: 0.912, box mAP50-95: 0.634"."""
    texts = (f"{title}: {text}" for title, text in figures(report).items())
    return ", ".join(texts).replace(":", f" {when}:", 1)
