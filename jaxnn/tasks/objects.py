"""Measuring a detector: its mAP, and what it finds and misses at its best threshold."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxnn import image
from jaxnn.data.datasets.dataset import Dataset
from jaxnn.data.datasets.scenes import Boxes, Instances, Poses
from jaxnn.errors import Error, note
from jaxnn.tasks import metrics
from jaxnn.tasks.cases import Case, Chart, Mark, Marked, Verdict, View
from jaxnn.tasks.matching import class_numbers
from jaxnn.tasks.metrics import LEVELS, Answers, Sweep
from jaxnn.tasks.prediction import Predictor
from jaxnn.tasks.readings.reading import Size
from jaxnn.tasks.results import Prediction
from jaxnn.tasks.similarities import KINDS, Kind, mask_of
from jaxnn.tasks.task import Report

_NEAR = 0.2
"""A false detection so like an object of its class is a poor fit, and no sign of a wrong label."""


class _Judged(NamedTuple):
    """The detections of a photo, by falling score, and its objects."""

    answers: Answers
    matches: np.ndarray
    """For each detection, the object that it finds, or else one of another class there, or -1."""
    are_near: np.ndarray
    labels: np.ndarray
    """The class of each object, or -1 if it is ignored."""

    def above(self, threshold: float) -> "_Judged":
        rows = slice(np.count_nonzero(self.answers.scores >= threshold))
        return _Judged(self.answers.at(rows), self.matches[rows], self.are_near[rows], self.labels)

    def missed(self) -> np.ndarray:
        found = self.matches[self.answers.verdicts > 0]
        return np.setdiff1d(np.flatnonzero(self.labels >= 0), found)

    def pairs(self) -> Iterator[tuple[int, int]]:
        """The true class and the guessed one, where -1 is nothing."""
        missed = {n: self.labels[n] for n in self.missed()}
        for guess, verdict, match in zip(self.answers.classes, self.answers.verdicts, self.matches):
            if verdict:
                yield guess if verdict > 0 else missed.pop(match, -1), guess
        yield from ((label, -1) for label in missed.values())


def measure(predictor: Predictor, dataset: Dataset) -> Report:
    predictor = predictor.with_room_for(max(3 * len(y.classes) for _, y in dataset.examples))
    _check_details(predictor, dataset)
    names, kinds = dataset.names, KINDS[type(dataset.examples[0][1])]
    own = {number: index for index, number in enumerate(class_numbers(predictor, dataset))}
    totals = {kind: metrics.AveragePrecision(len(names), kind.most) for kind in kinds}
    photos = []
    for path, truth in dataset.examples:
        found = predictor(photo := image.load(path))
        rows, classes = _known(found, own)
        for kind, total in totals.items():
            similarity = kind.compare(found, rows, truth, photo.shape[:2])
            total.add(classes, found.scores[rows], truth.classes, similarity)
        photos.append(_judged(_as_in_run(predictor, photo, found), own, truth, photo.shape[:2]))
    report = _means(names, totals)
    counts = _counts(names, photos, predictor.reading().threshold)
    threshold = counts["best_threshold"]
    cases = [
        _case(each.above(threshold), partial(_views, predictor, own, names, threshold, *example))
        for each, example in zip(photos, dataset.examples)
    ]
    each = {name: x | counts["classes"].get(name, {}) for name, x in report.pop("classes").items()}
    report |= {"matched_by": kinds[-1].name, **counts, "classes": each}
    report["resampled"] = totals[kinds[-1]].map50
    return report | {"cases": cases, "error_name": "false and missed objects"}


def _check_details(predictor: Predictor, dataset: Dataset) -> None:
    task, source = predictor.reading().task, predictor.net.graph.source
    if task == "pose" and dataset.keypoints:
        count = predictor(image.load(dataset.examples[0][0])).keypoints.shape[1]
        if count != dataset.keypoints:
            raise Error(
                f"{dataset.path}: has {dataset.keypoints} keypoints for each object, and "
                f"{source} gives {count}"
            )
    elif task != "detect" and type(dataset.examples[0][1]) is Boxes:
        details = "keypoints" if task == "pose" else "outlines"
        note(f"{dataset.path}: has no {details}, so only the boxes of {source} are measured")


def _known(found: Prediction, own: dict[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """The rows whose class the dataset has, and its numbers for those."""
    classes = np.array([own.get(number, -1) for number in found.classes], np.int32)
    return np.flatnonzero(classes >= 0), classes[classes >= 0]


def _as_in_run(predictor: Predictor, photo: np.ndarray, found: Prediction) -> Prediction:
    """mAP gains from overlapping boxes, but a threshold is chosen for the usual suppression."""
    return predictor.replaying(found.outputs)(photo)


def _judged(found: Prediction, own: dict[int, int], truth: Boxes, size: Size) -> _Judged:
    rows, classes = _known(found, own)
    similarity = KINDS[type(truth)][-1].compare(found, rows, truth, size)
    is_own = classes[:, None] == truth.classes
    matches, verdicts = (each[:, 0] for each in similarity.matches(is_own, LEVELS[:1]))
    others = np.column_stack([np.full(len(rows), LEVELS[0]), similarity.table * ~is_own])
    return _Judged(
        Answers(classes, found.scores[rows], verdicts),
        np.where(verdicts < 0, others.argmax(1) - 1, matches).astype(np.int32),
        (similarity.table * is_own).max(1, initial=0) > _NEAR,
        np.where(similarity.ignored, -1, truth.classes),
    )


def _means(names: list[str], totals: dict[Kind, metrics.AveragePrecision]) -> Report:
    report: Report = {"classes": {}}
    for kind, total in totals.items():
        curves = total.by_class()
        for key, levels in (kind.prefix + "map50", 1), (kind.prefix + "map50_95", len(LEVELS)):
            values = {names[n]: float(curve[:levels].mean()) for n, curve in curves.items()}
            report[key] = float(np.mean([*values.values()] or 0))
            for name, value in values.items():
                report["classes"].setdefault(name, {})[key] = value
    return report


def _counts(names: list[str], photos: list[_Judged], default: float) -> Report:
    answers = Answers.joined([each.answers for each in photos])
    count = sum(int((each.labels >= 0).sum()) for each in photos)
    sweep = Sweep.of(answers.scores, answers.verdicts, count)
    threshold, table = sweep.best_threshold() or default, np.zeros((len(names) + 1,) * 2, int)
    for pair in (pair for each in photos for pair in each.above(threshold).pairs()):
        table[pair] += 1
    classes, curves = metrics.by_class(names, table, answers)
    used = np.flatnonzero((table + table.T)[:-1].any(1)).tolist()
    rates = {"precision": sweep.precision, "recall": sweep.recall, "F1": sweep.f1}
    lines = {name: (sweep.scores, values) for name, values in rates.items()}
    return {
        "best_threshold": threshold,
        **metrics.rates(table, used),
        "classes": classes,
        "confusion": {
            "classes": [names[n] for n in used],
            "counts": table[np.ix_([*used, -1], [*used, -1])].tolist(),
        },
        "charts": [curves, Chart("All objects, by threshold", "threshold", "", lines, (0, 1))],
    }


def _case(photo: _Judged, views: partial[dict[str, View]]) -> Case:
    _, scores, verdicts = photo.answers
    right, wrong = int((verdicts > 0).sum()), int((verdicts < 0).sum())
    missed, telling = len(photo.missed()), (verdicts > 0) | (verdicts < 0) & ~photo.are_near
    truth = "1 object" if right + missed == 1 else f"{right + missed} objects"
    answer = f"{right} right, {wrong} false, {missed} missed"
    return Case(wrong + missed, truth, answer, scores[telling], verdicts[telling] > 0, views)


def _views(
    predictor: Predictor,
    own: dict[int, int],
    names: list[str],
    threshold: float,
    path: Path,
    truth: Boxes,
) -> dict[str, View]:
    photo = image.load(path)
    found, size = _as_in_run(predictor, photo, predictor(photo)), photo.shape[:2]
    judged = _judged(found, own, truth, size).above(threshold)

    def marked(verdict: Verdict, n: int) -> Mark:
        name = names[truth.classes[n]] + " (crowd)" * bool(truth.crowds[n])
        return Mark(verdict, truth.corners[n] * np.tile(size[::-1], 2), name)

    def objects() -> Iterator[Mark]:
        for n in range(len(truth.classes)):
            points = truth.keypoints[n] * (*size[::-1], 1) if isinstance(truth, Poses) else ()
            mask = mask_of(truth, n, size) if isinstance(truth, Instances) else None
            yield marked("truth", n)._replace(points=points, mask=mask)

    def detections() -> Iterator[Mark]:
        yield from (marked("missed", n) for n in judged.missed())
        for row, label, score, verdict in zip(_known(found, own)[0], *judged.answers):
            if verdict:
                yield Mark(
                    "right" if verdict > 0 else "false",
                    found.boxes[row],
                    f"{names[label]} {score:.2f}",
                    () if found.keypoints is None else found.keypoints[row],
                    None if found.masks is None else found.masks[row],
                )

    return {"truth": Marked(photo, objects()), "prediction": Marked(photo, detections())}
