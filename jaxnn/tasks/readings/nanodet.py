"""NanoDet and NanoDet-Plus.

Both have the generalised focal loss (Li et al., arXiv:2006.04388). NanoDet assigns anchors by ATSS
(Zhang et al., arXiv:1912.02424), and NanoDet-Plus by the cost of their soft labels.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn.core import forms
from jaxnn.errors import Error, require
from jaxnn.layers.boxes import from_distributions, generalized_iou, iou
from jaxnn.layers.linear import matmul
from jaxnn.tasks.finetuning import assignment
from jaxnn.tasks.finetuning.decoded_head import DecodedHead
from jaxnn.tasks.finetuning.yolo_losses import Balance, Truth
from jaxnn.tasks.preprocessing import IMAGENET
from jaxnn.tasks.readings.decoded import has_places
from jaxnn.tasks.readings.reading import (
    Evidence,
    Reading,
    Size,
    are_probabilities,
    corners,
    counted,
    grid,
    strides_of,
)
from jaxnn.tasks.readings.rows import Decoder, Rows, level_of, table_of

DECODERS = "nanodet", "nanodet-plus"
_NANODET: Any = {"takes": IMAGENET.in_order("bgr"), "threshold": 0.35}
_BINS = 4 * 8
"""In a head that gives them in one table with the classes."""
_ANCHOR_SIDE, _NEAREST = 5, 9
"""ATSS looks at so many cells of each stride, whose anchors are squares of so many strides."""
_MOST_ANCHORS = 13


@dataclass(frozen=True)
class _Decoder(Decoder):
    is_plus: bool = False
    scores: tuple[int, ...] = ()
    """Which outputs have them, if the others have the bins."""
    has_logits: bool = False

    def rows(self, outputs: Sequence[Any], size: Size) -> Rows:
        classes, sides, points, strides = self.parts(outputs, size)
        boxes = from_distributions(sides, points, strides)
        classes = jax.nn.sigmoid(classes) if self.has_logits else classes
        return Rows(boxes, classes, sides=sides, points=points * strides, strides=strides)

    def parts(self, outputs: Sequence[Any], size: Size) -> tuple[Any, ...]:
        """For each cell its classes, its bins, its point in strides, and its stride."""
        if self.scores:
            groups = ([y for n, y in enumerate(outputs) if (n in self.scores) == x] for x in (1, 0))
            (classes, counts), (sides, others) = (_joined(group, size) for group in groups)
            fits = counts and counts == others and sides.shape[1] % 4 == 0
        else:
            table, counts = _joined(outputs, size)
            fits = counts and table.shape[1] > _BINS
            classes, sides = table[:, :-_BINS], table[:, -_BINS:]
        expected = "(cells, classes) and (cells, 4 * bins), in pairs or as one table"
        require(fits, f"NanoDet's outputs are {expected}, not {[y.shape for y in outputs]}")
        points, strides = zip(*(level_of(size, count) for count in counts))
        # NanoDet's distances start from the centre of a cell, and NanoDet-Plus's from its corner.
        starts = np.concatenate(points) + (0 if self.is_plus else 0.5)
        return classes, sides, starts, np.repeat(np.float32(strides), counts)[:, None]


def _joined(outputs: Sequence[Any], size: Size) -> tuple[Any, list[int]]:
    """One table, and how many of its rows each stride has. There are none if it is no such head."""
    if (table := table_of(outputs, size)) is not None:
        return table, [math.prod(grid(size, n)) for n in strides_of(size, len(table))]
    if not outputs or any(y.ndim != 2 or y.shape[1] != outputs[0].shape[1] for y in outputs):
        return np.zeros((0, 0)), []
    tables = sorted(outputs, key=len, reverse=True)
    return tables[0].__array_namespace__().concat(tables), list(map(len, tables))


def nanodet(outputs: Sequence[Any], size: Sequence[int]) -> tuple[Array, Array]:
    """From scores `(cells, classes)` and then distances `(cells, 4 * bins)` for each stride.

    >>> [y.shape for y in nanodet([jnp.zeros((16, 2)), jnp.zeros((16, 32))], (32, 32))]
    [(16, 4), (2, 16)]
    """
    rows = _Decoder(scores=tuple(range(0, len(outputs), 2))).rows(outputs, tuple(size))
    return rows.boxes, jnp.asarray(rows.classes).T


def nanodet_plus(output: Any, size: Sequence[int]) -> tuple[Array, Array]:
    """From `(M, classes + 32)`, whose classes are probabilities.

    >>> [y.shape for y in nanodet_plus(jnp.zeros((85, 34)), (64, 64))]
    [(85, 4), (2, 85)]
    """
    rows = _Decoder(is_plus=True).rows([output], tuple(size))
    return rows.boxes, jnp.asarray(rows.classes).T


def readings(evidence: Evidence) -> Iterator[Reading]:
    outputs, size = evidence.outputs, evidence.size
    table = table_of(outputs, size)
    if table is None:
        scores = tuple(n for n, y in enumerate(outputs) if are_probabilities(y))
        if 2 * len(scores) != len(outputs):
            scores = tuple(range(0, len(outputs), 2))
        decoder, likely = _Decoder(scores=scores), True
    elif (width := table.shape[1]) > _BINS and not has_places(table, size):
        decoder = _Decoder(has_logits=not are_probabilities(table[:, :-_BINS]))
        # Three grids of three times a number may as well be those of YOLOv5.
        likely = evidence.has_heads(width) and (len(outputs) != 3 or width % 3 > 0)
    else:
        return
    with suppress(Error):
        classes, sides, _, strides = decoder.parts(outputs, size)
        count, is_plus = classes.shape[1], _seems_plus(evidence, table is not None, strides)
        why = f"each anchor has {counted(count)} and {sides.shape[1]} bins"
        for plus, name in zip((False, True), DECODERS):
            own, fits = replace(decoder, is_plus=plus), likely and plus == is_plus
            yield Reading("detect", why, name, own, count, likely=fits, **_NANODET)


def _seems_plus(evidence: Evidence, is_one_table: bool, strides: np.ndarray) -> bool:
    """Either is exported in either layout. NanoDet-Plus has wider kernels and a fourth stride."""
    kernels = (evidence.graph.form(node) for node in reversed(evidence.graph.nodes))
    depthwise = (x.kernel[0] for x in kernels if isinstance(x, forms.Linear) and x.groups > 1)
    width = next(depthwise, None)
    return is_one_table if width is None else width == 5 or len(np.unique(strides)) == 4


class _Head(DecodedHead):
    stride = 32
    decoder: _Decoder

    @property
    def after_classes(self) -> int:
        return self.shapes.sides.shape[1]

    def judge(self, rows: Rows, truth: Truth, balance: Balance) -> Array:
        points, strides = rows.points, rows.strides
        assign = by_soft_labels if self.decoder.is_plus else by_atss
        objects, positive = assign(rows, truth)
        boxes = truth.boxes[objects]
        wanted = jax.nn.one_hot(truth.classes[objects], rows.classes.shape[1]) * positive[:, None]
        quality = iou(lax.stop_gradient(rows.boxes).T, boxes.T)[:, None]
        classes = matmul(_quality_focal_loss(rows.classes, wanted * quality), balance.class_weights)

        logits = rows.sides.reshape(len(boxes), 4, -1)
        distances = jnp.hstack([points - boxes[:, :2], boxes[:, 2:] - points]) / strides
        bins = np.arange(logits.shape[-1])
        nearest = jax.nn.relu(1 - abs(distances.clip(0, bins[-1])[..., None] - bins))
        distribution = -(nearest * jax.nn.log_softmax(logits)).sum(-1).mean(-1)
        places = 2 * (1 - generalized_iou(rows.boxes, boxes)) + 0.25 * distribution
        # A box counts as much as its score, against the mean of those in the photo.
        weights = lax.stop_gradient(rows.classes).max(1) * positive
        weights *= positive.sum() / (weights.sum() + 1e-9) * matmul(wanted, balance.class_weights)
        return (classes + weights * places).sum() / _MOST_ANCHORS


def _quality_focal_loss(scores: Array, targets: Array | float) -> Array:
    return assignment.cross_entropy(scores, targets) * jnp.square(scores - targets)


def by_atss(rows: Rows, truth: Truth) -> tuple[Array, Array]:
    """Of the anchors nearest to an object, it takes those that overlap it more than usual."""
    points, strides = rows.points, rows.strides
    shared = assignment.overlaps(truth, corners(points, _ANCHOR_SIDE * strides))
    nearness = -jnp.square(assignment.offsets(truth, points)).sum(0)
    levels = jnp.split(nearness, np.flatnonzero(np.diff(strides[:, 0])) + 1, 1)
    near = jnp.hstack([x >= assignment.largest(x, _NEAREST).min(1)[:, None] for x in levels])
    usual = shared.mean(1, where=near, keepdims=True) + shared.std(1, where=near, keepdims=True)
    allowed = near & assignment.inside(truth, points, strides)
    # Where none stands out, its best one still does.
    least = jnp.minimum(usual, (shared * allowed).max(1, keepdims=True))
    return assignment.settled(allowed & (shared >= least), shared)


def by_soft_labels(rows: Rows, truth: Truth) -> tuple[Array, Array]:
    """A shipped file lacks the auxiliary head that guided this, so the net's own boxes do."""
    shared, scores = assignment.overlaps(truth, rows.boxes), lax.stop_gradient(rows.classes).T
    own, of_none = scores[truth.classes], _quality_focal_loss(scores, 0).sum(0)
    costs = of_none + _quality_focal_loss(own, shared) - _quality_focal_loss(own, 0)
    inside = assignment.inside(truth, rows.points, rows.strides)
    return assignment.cheapest(costs - 3 * assignment.log(shared), shared, inside, _MOST_ANCHORS)


HEADS = {("detect", name): _Head for name in DECODERS}
