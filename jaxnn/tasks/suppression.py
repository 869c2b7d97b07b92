"""From a detector's candidates to its detections."""

from functools import partial

import jax
import numpy as np

from jaxnn.layers.nms import nms, weighted_nms
from jaxnn.tasks.readings.reading import Candidates, rotations

MOST_BOXES = 300
_MOST_CANDIDATES = 4096
_FACE_OVERLAP = 0.3
_nms, _weighted = (
    jax.jit(
        partial(f, max_outputs=MOST_BOXES, score_threshold=0.0), static_argnames="iou_threshold"
    )
    for f in (nms, weighted_nms)
)


def select(
    found: Candidates, how: str | None, threshold: float, overlap: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The candidate, the class and the box of each detection, by falling score."""
    is_finite = np.isfinite(found.boxes).all(1, keepdims=True)
    rows, labels = np.nonzero((found.scores >= threshold) & (found.scores > 0) & is_finite)
    order = np.argsort(-found.scores[rows, labels], kind="stable")[:_MOST_CANDIDATES]
    rows, labels = rows[order], labels[order]
    boxes = found.boxes[rows].astype(np.float32)
    if not how or not len(rows):
        return rows, labels, boxes
    if found.angles is not None:
        kept = _rotated_nms(boxes, found.angles[rows], labels, overlap)
        return rows[kept], labels[kept], boxes[kept]
    # Each class gets a place of its own, so that one pass serves all. A fixed size compiles once.
    apart, scores = (
        np.zeros((_MOST_CANDIDATES, 4), np.float32),
        np.zeros(_MOST_CANDIDATES, np.float32),
    )
    places = np.unique(labels, return_inverse=True)[1] * (np.ptp(boxes) + 1)
    apart[: len(rows)], scores[: len(rows)] = boxes + places[:, None], found.scores[rows, labels]
    if how == "weighted":
        kept, merged = map(np.asarray, _weighted(apart, scores, iou_threshold=_FACE_OVERLAP))
        boxes[kept[kept >= 0]] = merged[kept >= 0]
    else:
        kept = np.asarray(_nms(apart, scores, iou_threshold=overlap)[0])
    kept = kept[kept >= 0]
    return rows[kept], labels[kept], boxes[kept]


def _rotated_nms(
    boxes: np.ndarray, angles: np.ndarray, labels: np.ndarray, overlap: float
) -> np.ndarray:
    """Each box is a Gaussian, and their overlap is ProbIoU (Llerena et al., arXiv:2106.06072)."""
    centers, axes = (boxes[:, :2] + boxes[:, 2:]) / 2, rotations(angles)
    spreads = axes * (np.square(boxes[:, 2:] - boxes[:, :2]) / 12 + 1e-6)[:, None] @ axes.mT
    volumes, left, kept = np.linalg.det(spreads), np.arange(len(boxes)), list[int]()
    while len(left) and len(kept) < MOST_BOXES:
        best, left = left[0], left[1:]
        kept.append(best)
        mean, gap = (spreads[left] + spreads[best]) / 2, (centers[left] - centers[best])[..., None]
        distance = (gap.mT @ np.linalg.solve(mean, gap))[:, 0, 0] / 8
        distance += np.log(np.linalg.det(mean) / np.sqrt(volumes[left] * volumes[best])) / 2
        overlaps = 1 - np.sqrt(1 - np.exp(-distance.clip(0)))
        left = left[(labels[left] != labels[best]) | (overlaps <= overlap)]
    return np.array(kept)
