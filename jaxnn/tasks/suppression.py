"""From a detector's candidates to its detections."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from jaxnn.core import disk_cache
from jaxnn.layers.nms import nms
from jaxnn.tasks import metrics
from jaxnn.tasks.readings.reading import Candidates, rotations
from jaxnn.tasks.results import Chosen

_FEWEST_SLOTS, _CANDIDATES_FOR_A_BOX = 4096, 13
_WEIGHTED_OVERLAP = 0.3


def select(
    found: Candidates, how: str | None, threshold: float, overlap: float, most: int | None = None
) -> Chosen:
    is_finite = np.isfinite(found.boxes).all(1, keepdims=True)
    rows, labels = np.nonzero((found.scores >= threshold) & (found.scores > 0) & is_finite)
    order = np.argsort(-found.scores[rows, labels], kind="stable")
    order = order[: most and most * _CANDIDATES_FOR_A_BOX]
    rows, labels = rows[order], labels[order]
    boxes, scores = found.boxes[rows].astype(np.float32), found.scores[rows, labels]
    points = None if found.keypoints is None else found.keypoints[rows]
    if not how or not len(rows):
        return Chosen(rows, labels, boxes, points)
    overlap = _WEIGHTED_OVERLAP if how == "weighted" else overlap
    # Each class gets a place of its own, so that one pass serves all. Of very many candidates,
    # each class gets a pass, which keeps the work from growing with the square of all of them.
    groups = labels if len(rows) > _FEWEST_SLOTS else np.zeros_like(labels)
    kept = []
    for own in (np.flatnonzero(groups == group) for group in np.unique(groups)):
        if found.angles is None:
            chosen = _upright_nms(boxes[own], scores[own], labels[own], overlap, most)
        else:
            chosen = _rotated_nms(boxes[own], found.angles[rows[own]], labels[own], overlap)
        kept.append(own[chosen])
    best = np.sort(np.concatenate(kept))[:most]
    merge = _merger(boxes, scores, best) if how == "weighted" else lambda x: x[best]
    return Chosen(rows[best], labels[best], merge(boxes), None if points is None else merge(points))


def _merger(
    boxes: np.ndarray, scores: np.ndarray, kept: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """MediaPipe gives the mean, by score, of a kept candidate and of those that it suppresses."""
    near = metrics.overlaps(boxes[kept], boxes, np.zeros(len(boxes), bool)) > _WEIGHTED_OVERLAP
    near[range(len(kept)), kept] = True
    weights = scores * (near & (near.cumsum(0) == 1))
    return lambda x: np.tensordot(weights / weights.sum(1, keepdims=True), x, 1)


def _upright_nms(
    boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, overlap: float, most: int | None
) -> np.ndarray:
    slots = max(_FEWEST_SLOTS, 2 ** (len(boxes) - 1).bit_length())  # Each size compiles once.
    places = np.unique(labels, return_inverse=True)[1][:, None] * (np.ptp(boxes) + 1)
    apart = np.pad(np.float32(boxes + places), ((0, slots - len(boxes)), (0, 0)))
    padded = np.pad(np.float32(scores), (0, slots - len(boxes)))
    kept = np.asarray(_nms(slots, overlap, min(most or slots, slots))(apart, padded))
    return kept[kept >= 0]


@lru_cache
def _nms(slots: int, overlap: float, most: int) -> Callable[..., Any]:
    def kept(boxes: jax.Array, scores: jax.Array) -> jax.Array:
        return nms(boxes, scores, iou_threshold=overlap, max_outputs=most, score_threshold=0.0)[0]

    arguments = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((slots, 4), (slots,))]
    return disk_cache.compiled(kept, arguments, {}, overlap, most)


def _rotated_nms(
    boxes: np.ndarray, angles: np.ndarray, labels: np.ndarray, overlap: float
) -> np.ndarray:
    """Each box is a Gaussian, and their overlap is ProbIoU (Llerena et al., arXiv:2106.06072)."""
    centers, axes = (boxes[:, :2] + boxes[:, 2:]) / 2, rotations(angles)
    spreads = axes * (np.square(boxes[:, 2:] - boxes[:, :2]) / 12 + 1e-6)[:, None] @ axes.mT
    volumes, left, kept = np.linalg.det(spreads), np.arange(len(boxes)), list[int]()
    while len(left):
        best, left = left[0], left[1:]
        kept.append(best)
        mean, gap = (spreads[left] + spreads[best]) / 2, (centers[left] - centers[best])[..., None]
        distance = (gap.mT @ np.linalg.solve(mean, gap))[:, 0, 0] / 8
        distance += np.log(np.linalg.det(mean) / np.sqrt(volumes[left] * volumes[best])) / 2
        overlaps = 1 - np.sqrt(1 - np.exp(-distance.clip(0)))
        left = left[(labels[left] != labels[best]) | (overlaps <= overlap)]
    return np.array(kept)
