"""COCO's mean average precision, and what follows from a confusion matrix."""

from collections import Counter, defaultdict

import numpy as np

_OVERLAPS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_MOST_DETECTIONS = 100
"""For each photo and class. With more objects than that, it is three for each."""


class AveragePrecision:
    """Collects the matches of each photo. Boxes are x1, y1, x2, y2."""

    def __init__(self) -> None:
        self._truths: Counter[int] = Counter()
        self._found: dict[int, list[np.ndarray]] = defaultdict(list)

    def add(
        self,
        boxes: np.ndarray,
        classes: np.ndarray,
        scores: np.ndarray,
        truths: np.ndarray,
        labels: np.ndarray,
        crowds: np.ndarray,
    ) -> None:
        self._truths.update(labels[~crowds].tolist())
        for label in np.unique(classes).tolist():
            own = np.flatnonzero(classes == label)
            count = np.count_nonzero(labels == label)
            most = 3 * count if count > _MOST_DETECTIONS else _MOST_DETECTIONS
            own = own[np.argsort(-scores[own], kind="stable")][:most]
            verdicts = _verdicts(boxes[own], truths[labels == label], crowds[labels == label])
            self._found[label].append(np.column_stack([scores[own], verdicts]))

    def by_class(self) -> dict[int, np.ndarray]:
        """For each class that has a box, its average precision at each overlap from 0.5 to 0.95."""
        result = {}
        for label, count in sorted(self._truths.items()):
            rows = np.concatenate([np.zeros((0, 1 + len(_OVERLAPS))), *self._found[label]])
            verdicts = rows[np.argsort(-rows[:, 0], kind="stable"), 1:]
            hits, misses = (verdicts > 0).cumsum(0), (verdicts < 0).cumsum(0)
            precision = np.maximum.accumulate((hits / np.maximum(hits + misses, 1))[::-1])[::-1]
            result[label] = np.array(
                [
                    np.append(p, 0)[np.searchsorted(h / count, _RECALLS)].mean()
                    for p, h in zip(precision.T, hits.T)
                ]
            )
        return result


def overlaps(boxes: np.ndarray, truths: np.ndarray, crowds: np.ndarray) -> np.ndarray:
    """The IoU of each box with each truth. With a crowd, it is the share of the box within it."""
    low, high = np.maximum(boxes[:, None], truths), np.minimum(boxes[:, None], truths)
    shared = (high[..., 2:] - low[..., :2]).clip(0).prod(-1)
    own, theirs = ((each[:, 2:] - each[:, :2]).prod(-1) for each in (boxes, truths))
    return shared / np.maximum(own[:, None] + np.where(crowds, 0, theirs - shared), 1e-12)


def _verdicts(boxes: np.ndarray, truths: np.ndarray, crowds: np.ndarray) -> np.ndarray:
    """For each box and overlap: 1 if it finds an object, 0 if it lies in a crowd, and else -1."""
    table = overlaps(boxes, truths, crowds)
    verdicts = np.where(table[:, crowds].max(1, initial=0)[:, None] >= _OVERLAPS, 0, -1)
    free, levels = np.tile(~crowds, (len(_OVERLAPS), 1)), np.arange(len(_OVERLAPS))
    for index in np.flatnonzero(table.max(1, initial=0) >= _OVERLAPS[0]):
        best = (open_overlaps := table[index] * free).argmax(1)
        hit = open_overlaps[levels, best] >= _OVERLAPS
        verdicts[index, hit], free[levels[hit], best[hit]] = 1, False
    return verdicts


def confusion(truths: np.ndarray, guesses: np.ndarray, count: int) -> np.ndarray:
    """A row for each true class, and a column for each guess."""
    return np.bincount(
        np.ravel(truths).astype(int) * count + np.ravel(guesses), minlength=count**2
    ).reshape(count, count)
