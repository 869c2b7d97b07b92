"""The losses of YOLOv8 and YOLOv5 for one photo.

Task-aligned assignment is from TOOD (Feng et al., arXiv:2108.07755), the distribution focal loss
from GFL (Li et al., arXiv:2006.04388), and CIoU from Zheng et al. (arXiv:1911.08287).
Keypoints have the losses of YOLO-Pose (Maji et al., arXiv:2204.06806) and the L1 term of ED-Pose
(Yang et al., arXiv:2302.01593), and masks that of YOLACT (Bolya et al., arXiv:1904.02689).
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from optax import sigmoid_binary_cross_entropy

from jaxnn.layers.boxes import iou
from jaxnn.layers.linear import einsum
from jaxnn.tasks.finetuning.yolo_head import BINS, MASK_STRIDE, Rows

_BEST_ANCHORS = 10
_SCORE_POWER, _OVERLAP_POWER = 0.5, 6
_MOST_RATIO = 4
"""YOLOv5's boxes reach up to four times the size of their anchors."""
_MOST_WEIGHT = 4
_EPSILON = 1e-7
_SIGMA = 0.1
"""That of every keypoint in the loss. COCO's range from 0.025 to 0.107."""
_MOST_MASKS = 128
"""Each costs a plane of logits, so only the anchors that fit their objects best draw one."""
_OKS_WEIGHT, _DISTANCE_WEIGHT, _MASK_WEIGHT = 4, 12, 8


class Truth(NamedTuple):
    boxes: Array
    """`(n, 4)`, in the input's pixels."""
    classes: Array
    """`(n,)`, with -1 for a row that is not used."""
    keypoints: Array | None = None
    """`(n, points, 3)`: x, y, and 1 if it is labelled and in view."""
    masks: Array | None = None
    """`(n, h, w)`: how much of each cell is covered, up to 255. Without an outline, none is."""


class Balance(NamedTuple):
    """What a dataset is like. Unlike a batch's sums, it leaves the photos independent."""

    objects_in_a_photo: float
    class_weights: np.ndarray

    @classmethod
    def of(cls, labels: Sequence[np.ndarray], classes: int) -> Self:
        """Each class counts equally in mAP, so a rare one is given more weight."""
        counts = np.bincount(np.concatenate(labels), minlength=classes).clip(1)
        weights = np.sqrt(counts.max() / counts).clip(max=_MOST_WEIGHT)
        weights *= counts.sum() / (weights @ counts)
        return cls(counts.sum() / len(labels), weights.astype(np.float32))


def complete_iou(a: Array, b: Array) -> Array:
    """IoU, less penalties for the distance of the centres and for the shapes. Both are `(n, 4)`."""
    overlap = iou(a.T, b.T)
    hull = jnp.maximum(a[:, 2:], b[:, 2:]) - jnp.minimum(a[:, :2], b[:, :2])
    gap = (a[:, :2] + a[:, 2:] - b[:, :2] - b[:, 2:]) / 2
    angles = [jnp.arctan2(x[:, 2] - x[:, 0], x[:, 3] - x[:, 1] + _EPSILON) for x in (a, b)]
    shape = jnp.square((angles[0] - angles[1]) * 2 / np.pi)
    weight = lax.stop_gradient(shape / (1 - overlap + shape + _EPSILON))
    return overlap - jnp.square(gap).sum(1) / (jnp.square(hull).sum(1) + _EPSILON) - weight * shape


def best_rows(table: Array) -> Array:
    """`argmax(0)`, which XLA computes one element at a time on a CPU."""
    rows = jnp.arange(len(table), dtype=jnp.float32)[:, None]
    return jnp.where(table == table.max(0), rows, rows[-1]).min(0).astype(jnp.int32)


def _overlaps(truth: Truth, rows: Rows) -> Array:
    """`(objects, anchors)`."""
    return iou(truth.boxes.T[:, :, None], lax.stop_gradient(rows.boxes).T[:, None])


def _offsets(truth: Truth, rows: Rows) -> list[Array]:
    """From each anchor's cell to each object's centre, along x and along y."""
    centers = (truth.boxes[:, :2] + truth.boxes[:, 2:]) / 2
    return [abs(centers[:, axis, None] - rows.centers[:, axis]) for axis in (0, 1)]


def _sizes(truth: Truth) -> Array:
    """`(2, objects, 1)`."""
    return (truth.boxes[:, 2:] - truth.boxes[:, :2]).T[..., None]


def assign(truth: Truth, rows: Rows) -> tuple[Array, Array]:
    """For each anchor, its object and the score to aim at, which is 0 for the background."""
    dx, dy = _offsets(truth, rows)
    # An object smaller than a cell may hold no cell's centre, and would never be learnt.
    width, height = jnp.maximum(_sizes(truth), rows.strides.min() + 1)
    inside = (dx < width / 2) & (dy < height / 2) & (truth.classes >= 0)[:, None]
    overlaps = _overlaps(truth, rows) * inside
    scores = jax.nn.sigmoid(lax.stop_gradient(rows.classes)).T[truth.classes]
    alignment = scores**_SCORE_POWER * overlaps**_OVERLAP_POWER
    least = lax.top_k(alignment, min(_BEST_ANCHORS, alignment.shape[1]))[0].min(1, keepdims=True)
    chosen = (alignment >= least) & (alignment > 0)
    objects = best_rows(overlaps * chosen)
    chosen &= objects == jnp.arange(len(chosen))[:, None]
    alignment, overlaps = alignment * chosen, overlaps * chosen
    best = jnp.maximum(alignment.max(1, keepdims=True), jnp.finfo(alignment.dtype).tiny)
    return objects, (alignment / best * overlaps.max(1, keepdims=True)).max(0)


Detail = Callable[[Rows, Truth, Array, Array], Array]
"""A further loss, given each anchor's object and its weight."""


def yolov8(rows: Rows, truth: Truth, balance: Balance, detail: Detail | None = None) -> Array:
    objects, weights = assign(truth, rows)
    boxes = truth.boxes[objects]
    targets = jax.nn.one_hot(truth.classes[objects], rows.classes.shape[1]) * weights[:, None]
    classes = (sigmoid_binary_cross_entropy(rows.classes, targets) * balance.class_weights).sum()
    distances = jnp.hstack([rows.centers - boxes[:, :2], boxes[:, 2:] - rows.centers])
    distances = (distances / rows.strides).clip(0, BINS - 1)
    nearest_bins = jax.nn.relu(1 - abs(distances[..., None] - np.arange(BINS)))
    distribution = -(nearest_bins * jax.nn.log_softmax(rows.sides)).sum(-1).mean(-1)
    places = 7.5 * (1 - complete_iou(rows.boxes, boxes)) + 1.5 * distribution
    weights = (targets * balance.class_weights).sum(1)
    total = classes + (places * weights).sum()
    if detail:
        total += detail(rows, truth, objects, weights)
    return total / (balance.objects_in_a_photo * _BEST_ANCHORS)


def keypoints(rows: Rows, truth: Truth, objects: Array, weights: Array) -> Array:
    """OKS has no gradient far from a keypoint, where new ones start, so the distance counts too."""
    assert rows.keypoints is not None
    assert truth.keypoints is not None
    wanted, scales = truth.keypoints[objects], jnp.sqrt(_sizes(truth).prod(0))[objects]
    offsets, is_seen = (
        (rows.keypoints[..., :2] - wanted[..., :2]) / scales[..., None],
        wanted[..., 2],
    )
    similarity = jnp.exp(-jnp.square(offsets).sum(-1) / (2 * (2 * _SIGMA) ** 2))
    places = _OKS_WEIGHT * (1 - similarity) + _DISTANCE_WEIGHT * abs(offsets).sum(-1)
    losses = (places * is_seen).sum(1) / is_seen.sum(1).clip(1)
    if rows.keypoints.shape[-1] > 2:
        losses += sigmoid_binary_cross_entropy(rows.keypoints[..., 2], is_seen).mean(1)
    return (losses * weights * is_seen.any(1)).sum()


def masks(rows: Rows, truth: Truth, objects: Array, weights: Array) -> Array:
    """A mask counts within its box and a cell around that, since a predicted box may be larger."""
    assert rows.coefficients is not None
    assert truth.masks is not None
    total = weights.sum()
    weights, anchors = lax.top_k(weights, min(_MOST_MASKS, len(weights)))
    boxes, wanted = truth.boxes[objects[anchors]] / MASK_STRIDE, truth.masks[objects[anchors]] / 255
    ys, xs = (
        (cells > boxes[:, axis, None] - 1) & (cells < boxes[:, axis + 2, None] + 1)
        for axis, cells in zip((1, 0), (np.arange(n) + 0.5 for n in wanted.shape[1:]))
    )
    logits = einsum("nc,hwc->nhw", rows.coefficients[anchors], rows.prototypes)
    inside = ys[:, :, None] & xs[:, None]
    losses = (sigmoid_binary_cross_entropy(logits, wanted) * inside).sum((1, 2))
    losses *= wanted.any((1, 2)) / inside.sum((1, 2)).clip(1)
    return _MASK_WEIGHT * (losses * weights).sum() * total / (weights.sum() + _EPSILON)


def yolov5(rows: Rows, truth: Truth, balance: Balance) -> Array:
    """An object goes to the anchors of about its size, in its cell and in the two nearest."""
    assert rows.anchors is not None
    dx, dy = (offset / rows.strides.T for offset in _offsets(truth, rows))
    ratios = _sizes(truth) / rows.anchors.T[:, None]
    fits = (jnp.maximum(ratios, 1 / ratios) < _MOST_RATIO).all(0) & (truth.classes >= 0)[:, None]
    chosen = fits & (jnp.maximum(dx, dy) < 1) & (jnp.minimum(dx, dy) <= 0.5)
    objects, positive = best_rows((_overlaps(truth, rows) + 1) * chosen), chosen.any(0)
    overlap = complete_iou(rows.boxes, truth.boxes[objects])
    targets = jax.nn.one_hot(truth.classes[objects], rows.classes.shape[1])
    classes = sigmoid_binary_cross_entropy(rows.classes, targets).sum(1)
    presence = lax.stop_gradient(overlap).clip(0) * positive
    objectness = sigmoid_binary_cross_entropy(rows.sides[:, -1], presence).sum()
    weights = positive * (targets * balance.class_weights).sum(1)
    of_objects = (weights * (1 - overlap + 0.25 * classes)).sum()
    return (of_objects + 0.25 * objectness) / (balance.objects_in_a_photo * _BEST_ANCHORS)
