"""YOLOX, with its SimOTA assignment and its loss (Ge et al., arXiv:2107.08430)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn.errors import require
from jaxnn.layers.boxes import from_centers, grown, iou
from jaxnn.layers.linear import matmul
from jaxnn.tasks.finetuning import assignment
from jaxnn.tasks.finetuning.assignment import cross_entropy
from jaxnn.tasks.finetuning.decoded_head import DecodedHead
from jaxnn.tasks.finetuning.yolo_losses import Balance, Truth
from jaxnn.tasks.readings.decoded import YOLOX, has_places
from jaxnn.tasks.readings.reading import (
    Evidence,
    Reading,
    Size,
    anchor_points,
    are_probabilities,
    corners,
    counted,
)
from jaxnn.tasks.readings.rows import Decoder, Rows, table_of

DECODERS = ("yolox",)
_RADIUS = 2.5
"""In strides, of the square around an object's centre whose anchors it prefers."""
_MOST_ANCHORS = 10
_FAR = 1e3
"""The cost of an anchor that is not both in the box and in that square. It outweighs all others."""


@dataclass(frozen=True)
class _Decoder(Decoder):
    is_raw: bool = True
    """If not, the file has made centres and sizes in pixels."""

    def rows(self, outputs: Sequence[Any], size: Size) -> Rows:
        table = table_of(outputs, size)
        fits = table is not None and table.shape[1] > 5
        require(fits, f"a YOLOX output is (cells, 5 + classes), not {outputs[0].shape}")
        centers, sides = table[:, :2], table[:, 2:4]
        points, strides = anchor_points(size, len(table))
        if self.is_raw:
            centers, sides = (points + centers) * strides, grown(jnp.asarray(strides), sides)
        boxes, middles = from_centers(centers, sides), (points + 0.5) * strides
        return Rows(boxes, table[:, 5:], table[:, 4:5], points=middles, strides=strides)


def yolox(output: Any, size: Sequence[int]) -> tuple[Array, Array]:
    """From the raw `(M, 5 + classes)`, whose objectness and classes are probabilities.

    >>> [y.shape for y in yolox(jnp.zeros((21, 7)), (32, 32))]
    [(21, 4), (2, 21)]
    """
    rows = _Decoder().rows([output], tuple(size))
    return rows.boxes, rows.scores.T


def readings(evidence: Evidence) -> Iterator[Reading]:
    table = table_of(evidence.outputs, evidence.size)
    if table is None or (classes := table.shape[1] - 5) < 1 or has_places(table, evidence.size):
        return
    if are_probabilities(table[:, 4:]):
        why = f"each anchor has a raw box, an objectness and {counted(classes)}"
        likely = evidence.has_heads(4, 1, classes)
        yield Reading("detect", why, "yolox", _Decoder(), classes, likely=likely, **YOLOX)


class _Head(DecodedHead):
    stride = 32

    def find_decoder(self, name: str | None) -> Decoder:
        """From outputs of 0, a box is as large as a cell. YOLOv6's table only looks the same."""
        outputs = list(map(np.asarray, jax.jit(self.outputs)(self.zeros)))
        decoder = _Decoder(is_raw=not table_of(outputs, self.size)[:, :4].any())
        found = decoder(outputs, self.size)
        points, strides = anchor_points(self.size, len(found.boxes))
        expected = corners(points * strides, strides)
        is_alike = np.allclose(found.scores, 0.25) and abs(found.boxes - expected).mean() < 1
        require(is_alike, "its last layers do not give boxes as those of yolox do")
        return decoder

    def judge(self, rows: Rows, truth: Truth, balance: Balance) -> Array:
        objects, positive = assign(rows, truth)
        shared = iou(rows.boxes.T, truth.boxes[objects].T)
        wanted = jax.nn.one_hot(truth.classes[objects], rows.classes.shape[1])
        classes = cross_entropy(rows.classes, wanted * lax.stop_gradient(shared)[:, None]).sum(1)
        weights = positive * matmul(wanted, balance.class_weights)
        objectness = cross_entropy(rows.objectness[:, 0], positive) * jnp.maximum(
            weights, ~positive
        )
        return (weights * (5 * (1 - shared**2) + classes) + objectness).sum() / _MOST_ANCHORS


def assign(rows: Rows, truth: Truth) -> tuple[Array, Array]:
    """For each anchor, its object, and whether it has one."""
    centers, strides, shared = rows.points, rows.strides, assignment.overlaps(truth, rows.boxes)
    inside = assignment.inside(truth, centers, strides)
    near = (assignment.offsets(truth, centers) < _RADIUS * strides.T).all(0)
    scores = jnp.sqrt(lax.stop_gradient(rows.scores)).T
    own, of_none = scores[truth.classes], cross_entropy(scores, 0).sum(0)
    costs = of_none + cross_entropy(own, 1) - cross_entropy(own, 0) - 3 * assignment.log(shared)
    allowed = (inside | near) & (truth.classes >= 0)[:, None]
    return assignment.cheapest(costs + _FAR * ~(inside & near), shared, allowed, _MOST_ANCHORS)


HEADS = {("detect", "yolox"): _Head}
