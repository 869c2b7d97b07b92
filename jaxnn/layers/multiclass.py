"""Paddle's `multiclass_nms`."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxnn.errors import Error
from jaxnn.layers.arithmetic import wide
from jaxnn.layers.nms import gather, labelled_rows, select


class Detections(NamedTuple):
    """The detections of a batch of B images, in K rows for each.

    Attributes:
        rows: `(B, K, 6)`: label, score, x1, y1, x2, y2. Unused rows come last, with label -1.
        indices: `(B, K)`: Paddle's index of each row's box, `image * M + box`, or for packed
            input `row * C + class`. Unused ones are -1.
        counts: `(B,)`: how many rows are used.
    """

    rows: Array
    indices: Array
    counts: Array

    def to_lod(self) -> tuple[np.ndarray, np.ndarray]:
        """The used rows, `(n, 6)`, and B + 1 offsets between which each image's lie."""
        rows, counts = np.asarray(self.rows), np.ravel(self.counts)
        return rows[np.asarray(self.indices) >= 0], np.concatenate([[0], counts.cumsum()])


def multiclass_nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    *,
    score_threshold: ArrayLike,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: ArrayLike,
    nms_eta: float = 1.0,
    background_label: int = 0,
    normalized: bool = True,
    rois_num: ArrayLike | None = None,
) -> Detections:
    """Suppresses within each class, and keeps the best of each image.

    Args:
        boxes: `(B, M, 4)`, or `(B, M, C, 4)` with a box for each class; packed, `(R, C, 4)`.
        scores: `(B, C, M)`; packed, `(R, C)`. Only those above `score_threshold` take part.
        nms_top_k: How many of the best of each class take part, or -1 for all.
        keep_top_k: How many rows an image has, or -1 for as many as it has candidates.
        nms_eta: After each kept box, multiplies `nms_threshold` while that exceeds 0.5.
        background_label: The class to leave out, or -1.
        normalized: False adds 1 to widths and heights, for coordinates that count pixels.
        rois_num: For packed input, `(B,)`: how many of the R rows belong to each image.

    Returns:
        Rows by class, and then by falling score; for packed input, by rising row instead.

    >>> boxes, scores = jnp.array([[[0, 0, 4, 4], [0, 0, 4, 5]]]), jnp.array([[[0.5, 0.75]]])
    >>> limits = {"nms_top_k": -1, "keep_top_k": 2, "background_label": -1}
    >>> found = multiclass_nms(boxes, scores, score_threshold=0.1, nms_threshold=0.5, **limits)
    >>> found.to_lod()[0].tolist()
    [[0.0, 0.75, 0.0, 0.0, 4.0, 5.0]]
    """
    shape, given = np.shape(scores), np.shape(boxes)
    if rois_num is None:
        if len(shape) != 3 or given not in [(*shape[::2], 4), (*shape[::2], shape[1], 4)]:
            wanted = "boxes (B, M, 4) or (B, M, C, 4) and scores (B, C, M)"
            raise Error(f"needs {wanted}, but got {given} and {shape}")
    else:
        rois_num = rois_num if isinstance(rois_num, Array) else np.asarray(rois_num)
        if len(shape) != 2 or given != (*shape, 4) or rois_num.ndim != 1:
            wanted = "boxes (R, C, 4), scores (R, C) and rois_num (B,)"
            raise Error(f"needs {wanted}, but got {given}, {shape} and {rois_num.shape}")
        known = not isinstance(rois_num, jax.core.Tracer)
        if known and (rois_num.sum() > shape[0] or (rois_num < 0).any()):
            raise Error(f"rois_num {rois_num.tolist()} does not divide up {shape[0]} rows")
    if min(nms_top_k, keep_top_k) < -1:
        raise Error("nms_top_k and keep_top_k must be counts, or -1 for all")
    settings = _Settings(nms_top_k, keep_top_k, nms_eta, background_label, normalized)
    return _detect(boxes, scores, rois_num, score_threshold, nms_threshold, settings)


class _Settings(NamedTuple):
    nms_top_k: int
    keep_top_k: int
    eta: float
    background: int
    normalized: bool


@partial(jax.jit, static_argnames="settings")
def _detect(
    boxes: Array,
    scores: Array,
    rois_num: Array | None,
    score_threshold: ArrayLike,
    nms_threshold: ArrayLike,
    settings: _Settings,
) -> Detections:
    boxes, scores = wide(boxes), wide(scores)
    classes, n = scores.shape[1], scores.shape[2 if rois_num is None else 0]
    foreground = np.arange(classes) != settings.background
    per_class = n if settings.nms_top_k < 0 else min(n, settings.nms_top_k)
    size = int(foreground.sum()) * per_class if settings.keep_top_k < 0 else settings.keep_top_k

    def one_image(boxes: Array, scores: Array, first: Array, present: Array | None) -> Detections:
        flat, count = select(
            boxes,
            scores if present is None else jnp.where(present, scores, -jnp.inf),
            max_outputs=size,
            iou_threshold=nms_threshold,
            score_threshold=jnp.where(foreground, score_threshold, jnp.inf),
            top_k=settings.nms_top_k,
            eta=settings.eta,
            normalized=settings.normalized,
            undefined=jnp.inf,
        )
        order = flat if present is not None else flat // max(n, 1)
        flat = flat[jnp.argsort(jnp.where(flat < 0, classes * n, order), stable=True)]
        label, box = jnp.divmod(flat, max(n, 1))
        kept = gather(boxes.reshape(-1, 4), box if len(boxes) == 1 else flat)
        rows = labelled_rows(label, gather(scores.ravel(), flat), kept, flat >= 0)
        index = first + box if present is None else box * classes + label
        return Detections(rows, jnp.where(flat < 0, -1, index), count)

    if rois_num is None:
        by_class = boxes[:, None] if boxes.ndim == 3 else boxes.swapaxes(1, 2)
        return jax.vmap(one_image)(by_class, scores, jnp.arange(len(scores)) * n, None)
    ends, places = jnp.cumsum(rois_num)[:, None], jnp.arange(n)
    present = (ends - rois_num[:, None] <= places) & (places < ends)
    return jax.vmap(partial(one_image, boxes.swapaxes(0, 1), scores.T))(ends, present)
