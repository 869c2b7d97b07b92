"""COCO's average precision, precision and recall at a threshold, and confusion matrices."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxnn.tasks.cases import Chart

LEVELS = np.linspace(0.5, 0.95, 10)
"""The IoU or OKS from which a detection finds an object."""
_RECALLS = np.linspace(0, 1, 101)
_MOST_CURVES = 8
Resampled = Callable[[np.ndarray], float]
"""A figure as it would be for some of the examples, by their places, which may repeat."""


def ratio(parts: Any, wholes: Any = 1) -> Resampled:
    """For a quotient of sums over the examples. Of several columns, it is the mean.

    >>> ratio([1, 0, 3], [1, 2, 4])(np.array([1, 2, 2]))
    0.6
    """
    both = np.stack(np.broadcast_arrays(parts, wholes), 1).reshape(len(parts), 2, -1)

    def figure(rows: np.ndarray) -> float:
        part, whole = both[rows].sum(0)
        return float((part / np.where(whole, whole, 1)).sum() / max(np.count_nonzero(whole), 1))

    return figure


class Similarity(NamedTuple):
    """Between the detections of a photo, by falling score, and its objects."""

    table: np.ndarray
    """`(detections, objects)`."""
    crowds: np.ndarray
    """The objects that any number of detections may match."""
    ignored: np.ndarray
    """Those, and any others whose matches count neither way."""

    def matches(self, allowed: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each detection and level, its object or -1, and a verdict of 1, 0 or -1."""
        table, each = self.table * allowed, np.arange(len(levels))
        found = np.full((len(table), len(levels)), -1)
        free = np.ones((len(levels), len(self.crowds)), bool)
        for row in np.flatnonzero(table.max(1, initial=0) >= levels[0]):
            merits = (table[row] + ~self.ignored) * (free & (table[row] >= levels[:, None]))
            best = merits.shape[1] - 1 - merits[:, ::-1].argmax(1)  # COCO takes the last of equals.
            hit = merits[each, best] > 0
            found[row, hit], free[hit, best[hit]] = best[hit], self.crowds[best[hit]]
        return found, np.append(~self.ignored, -1).astype(np.int8)[found]


class Answers(NamedTuple):
    """A model's claims that something is of a class."""

    classes: np.ndarray
    scores: np.ndarray
    verdicts: np.ndarray
    """1 if it is right, -1 if it is wrong and 0 if it does not count, perhaps at each level."""

    @classmethod
    def joined(cls, parts: Sequence["Answers"]) -> "Answers":
        return cls(*map(np.concatenate, zip(*parts)))

    def at(self, rows: Any) -> "Answers":
        return Answers(*(each[rows] for each in self))

    def by_class(self, count: int) -> list["Answers"]:
        """Those of each class, by falling score."""
        order = np.lexsort((-self.scores, self.classes))
        ends = np.bincount(self.classes, minlength=count).cumsum()
        return [self.at(rows) for rows in np.split(order, ends[:-1])]


class AveragePrecision:
    """Collects matches. In a photo, `most` of a class count, or three for each of more objects."""

    def __init__(self, classes: int, most: int) -> None:
        self._classes, self._most = classes, most
        self._answers: list[Answers] = []
        self._labels: list[np.ndarray] = []

    def add(
        self, classes: np.ndarray, scores: np.ndarray, labels: np.ndarray, similarity: Similarity
    ) -> None:
        self._labels.append(labels[~similarity.ignored])
        is_own, kept = classes[:, None] == labels, np.zeros(len(classes), bool)
        for label in np.unique(classes):
            count = np.count_nonzero(labels == label)
            most = 3 * count if count > self._most else self._most
            kept[np.flatnonzero(classes == label)[:most]] = True
        self._answers.append(
            Answers(classes, scores, similarity.matches(is_own, LEVELS)[1]).at(kept)
        )

    def map50(self, photos: np.ndarray) -> float:
        return float(np.mean([*self.by_class(photos, levels=1).values()] or 0))

    def by_class(self, photos: Any = None, levels: int | None = None) -> dict[int, np.ndarray]:
        """For each class that has an object, its average precision at each level."""
        photos = range(len(self._answers)) if photos is None else photos
        counts = np.bincount(np.concatenate([self._labels[n] for n in photos]).astype(int))
        answers = Answers.joined([self._answers[n] for n in photos]).by_class(self._classes)
        result = {}
        for label in np.flatnonzero(counts).tolist():
            verdicts = answers[label].verdicts[:, :levels]
            hits, misses = (verdicts > 0).cumsum(0), (verdicts < 0).cumsum(0)
            precision = _envelope(hits / np.maximum(hits + misses, 1))
            result[label] = np.array(
                [
                    np.append(p, 0)[np.searchsorted(h / counts[label], _RECALLS)].mean()
                    for p, h in zip(precision.T, hits.T)
                ]
            )
        return result


class Sweep(NamedTuple):
    """What each score would give as the threshold, from the highest."""

    scores: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray, verdicts: np.ndarray, count: int) -> "Sweep":
        """`count` is the number of things to find."""
        distinct, places = np.unique(-scores[verdicts != 0], return_inverse=True)
        given = np.bincount(places).cumsum()
        right = np.bincount(places, verdicts[verdicts != 0] > 0).cumsum()
        return cls(-distinct, right / given, right / max(count, 1), 2 * right / (given + count))

    def best_threshold(self) -> float | None:
        """A short number in the middle of those with the best F1, if any answer is right.

        >>> Sweep.of(np.array([0.9, 0.6151, 0.6142]), np.array([1, 1, -1]), 2).best_threshold()
        0.615
        """
        if not self.f1.any():
            return None
        high = self.scores[best := self.f1.argmax()]
        low = self.scores[best + 1] if best + 1 < len(self.scores) else high - abs(high) / 10
        middles = (round((float(low) + float(high)) / 2, digits) for digits in range(2, 12))
        return next((x for x in middles if low < x <= high), float(high))


def _envelope(precision: np.ndarray) -> np.ndarray:
    """At each recall, the best precision at that or any higher one."""
    return np.maximum.accumulate(precision[::-1])[::-1]


def overlaps(boxes: np.ndarray, truths: np.ndarray, crowds: np.ndarray) -> np.ndarray:
    """The IoU of each box with each truth. With a crowd, it is the share of the box within it."""
    low, high = np.maximum(boxes[:, None], truths), np.minimum(boxes[:, None], truths)
    shared = (high[..., 2:] - low[..., :2]).clip(0).prod(-1)
    own, theirs = ((each[:, 2:] - each[:, :2]).prod(-1) for each in (boxes, truths))
    return shared / np.maximum(own[:, None] + np.where(crowds, 0, theirs - shared), 1e-12)


def confusion(truths: np.ndarray, guesses: np.ndarray, count: int) -> np.ndarray:
    """A row for each true class, and a column for each guess."""
    return np.bincount(
        np.ravel(truths).astype(int) * count + np.ravel(guesses), minlength=count**2
    ).reshape(count, count)


def rates(table: np.ndarray, classes: Sequence[int]) -> dict[str, Any]:
    """What a confusion matrix says of some classes together."""
    right = int(table[classes, classes].sum())
    count, given = int(table[classes, :].sum()), int(table[:, classes].sum())
    return {
        "count": count,
        "true_positives": right,
        "false_positives": given - right,
        "false_negatives": count - right,
        "precision": right / max(given, 1),
        "recall": right / max(count, 1),
        "f1": 2 * right / max(count + given, 1),
    }


def by_class(
    names: Sequence[str], table: np.ndarray, answers: Answers
) -> tuple[dict[str, dict[str, Any]], Chart]:
    """The rates and the best threshold of each class that occurs, and their curves."""
    classes, sweeps = {}, {}
    for index, (name, own) in enumerate(zip(names, answers.by_class(len(names)))):
        if count := table[index].sum():
            sweeps[name] = sweep = Sweep.of(own.scores, own.verdicts, count)
            classes[name] = rates(table, [index]) | {
                "best_threshold": sweep.best_threshold(),
                "best_f1": float(sweep.f1.max(initial=0)),
            }
    return classes, _curves(sweeps)


def _curves(sweeps: Mapping[str, Sweep]) -> Chart:
    weakest = sorted(sweeps, key=lambda name: sweeps[name].f1.max(initial=0))[:_MOST_CURVES]
    lines = {
        name: (np.append(0, each.recall), _envelope(np.append(0, each.precision)))
        for name, each in sweeps.items()
        if name in weakest
    }
    which = "each class" if len(lines) == len(sweeps) else f"the {len(lines)} weakest classes"
    return Chart(f"Precision and recall of {which}", "recall", "precision", lines, (0, 1))
