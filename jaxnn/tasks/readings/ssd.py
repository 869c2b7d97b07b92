"""SSD (Liu et al., arXiv:1512.02325), and what shares its anchors: EfficientDet and UltraFace.

A head with a softmax has SSD's loss. One with sigmoids has the focal loss (Lin et al.,
arXiv:1708.02002), as EfficientDet and TensorFlow's mobile SSDs do.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxnn.core import forms
from jaxnn.data.datasets.dataset import Dataset
from jaxnn.errors import require
from jaxnn.layers.boxes import priors, shifted, shifts
from jaxnn.layers.linear import matmul
from jaxnn.tasks.finetuning import assignment
from jaxnn.tasks.finetuning.augmentation import Mosaics
from jaxnn.tasks.finetuning.decoded_head import DecodedHead
from jaxnn.tasks.finetuning.yolo_losses import Balance, Truth
from jaxnn.tasks.preprocessing import Scaling
from jaxnn.tasks.readings.reading import (
    Evidence,
    Reading,
    Size,
    are_probabilities,
    corners,
    follows,
    grid,
    is_softmax,
)
from jaxnn.tasks.readings.rows import Decoder, Rows

DECODERS = "ssd", "ultraface"
_VARIANCES = 0.1, 0.1, 0.2, 0.2
_ULTRAFACE_SIDES = {8: (10, 16, 24), 16: (32, 48), 32: (64, 96), 64: (128, 192, 256)}
_ULTRAFACE: Any = {"threshold": 0.7, "label": "face", "takes": Scaling((127.0,), (1 / 128,))}
_LEAST_OVERLAP, _NEGATIVES, _MOST_NEGATIVES = 0.5, 3, 1024
_ALPHA = 0.75


@dataclass(frozen=True)
class _Decoder(Decoder):
    """Of two outputs. By default, they are corners as fractions of the input, and a softmax."""

    boxes: int
    """Which output has them."""
    sizes: tuple[tuple[float, ...], ...] = ()
    """If the boxes are shifts of anchors, those as `priors` takes them."""
    variances: tuple[float, ...] = _VARIANCES
    is_tensorflows: bool = False
    """Whether y comes before x, and each class has a sigmoid, without a background."""
    has_logits: bool = False

    def rows(self, outputs: Sequence[Any], size: Size) -> Rows:
        boxes, scores = outputs[self.boxes], outputs[1 - self.boxes]
        if self.sizes:
            deltas = boxes[:, [1, 0, 3, 2]] if self.is_tensorflows else boxes
            anchors = corners(*np.split(priors(self.sizes), 2, 1))
            boxes = shifted(jnp.asarray(anchors), deltas * np.array(self.variances, np.float32))
        scores = jax.nn.sigmoid(scores) if self.has_logits else scores
        return Rows(boxes * np.tile(size[::-1], 2), scores[:, 0 if self.is_tensorflows else 1 :])


def readings(evidence: Evidence) -> Iterator[Reading]:
    outputs, stated = evidence.outputs, dict[str, Any](evidence.graph.metadata)
    if [y.ndim for y in outputs] != [2, 2]:
        return
    # Of two outputs with four columns, the scores are the one that has probabilities.
    signs = [(y.shape[1] != 4, is_softmax(y), are_probabilities(y)) for y in outputs]
    place = signs.index(min(signs))
    boxes, scores = outputs[place], outputs[1 - place]
    if boxes.shape != (len(scores), 4) or signs[0] == signs[1]:
        return
    found = Reading("detect", "", "ssd", classes=scores.shape[1] - 1, letterbox=False)
    sizes = tuple(zip(*[iter(stated.get("priors", ()))] * 4))
    if _count(sizes) == len(boxes) and len(variances := stated.get("variances", ())) == 4:
        decoder = _Decoder(place, sizes, variances, True, not are_probabilities(scores))
        why = "its metadata has an anchor for each box"
        yield replace(found, why=why, decode=decoder, classes=scores.shape[1])
    elif is_softmax(scores):
        sizes, is_decoded = _ultraface_sizes(evidence.size), _are_corners(boxes)
        if is_ultraface := _count(sizes) == len(boxes):
            why, decoder = (
                "it has UltraFace's anchors",
                _Decoder(place, () if is_decoded else sizes),
            )
            yield replace(found, why=why, decoder="ultraface", decode=decoder, **_ULTRAFACE)
        if is_decoded:
            why = "it gives corners and a softmax for each anchor"
            yield replace(found, why=why, decode=_Decoder(place), likely=not is_ultraface)


def _count(sizes: Sequence[Sequence[float]]) -> float:
    return sum(
        int(rows) * int(columns) if min(rows, columns) >= 1 else math.inf
        for rows, columns, *_ in sizes
    )


def _ultraface_sizes(size: Size) -> tuple[tuple[float, ...], ...]:
    sides = ((stride, side) for stride, own in _ULTRAFACE_SIDES.items() for side in own)
    return tuple((*grid(size, n), min(x / size[1], 1), min(x / size[0], 1)) for n, x in sides)


def _are_corners(boxes: np.ndarray) -> bool:
    return bool(np.mean(boxes[:, 2:] > boxes[:, :2]) > 0.99) and follows(boxes[:, 2], boxes[:, 0])


class _Head(DecodedHead):
    def find_decoder(self, name: str | None) -> Any:
        """A layer that picks the boxes has a decoder of its own."""
        for node in self.graph.nodes:
            if isinstance(form := self.graph.form(node), forms.Detection):
                require(form.classes, f"{node} does not state its number of classes")
                return node
        return super().find_decoder(name)

    def rows(self, maps: Sequence[Any], size: Size) -> Rows:
        if isinstance(self.decoder, Decoder):
            return super().rows(maps, size)
        node, form = self.decoder, self.graph.form(self.decoder)
        assert isinstance(form, forms.Detection)
        assert form.candidates
        inputs = self.outputs(maps, node.inputs)
        boxes, scores = form.candidates(self.weights.get(node.name, {}), *inputs)
        return Rows(boxes * np.tile(size[::-1], 2), scores)

    def sampler(self, mosaics: Mosaics, dataset: Dataset) -> Mosaics:
        return replace(mosaics, stretch=True)

    def judge(self, rows: Rows, truth: Truth, balance: Balance) -> Array:
        anchors = self.rows(self.zeros, self.size).boxes  # Without a shift, a box is its anchor.
        objects, positive = assign(anchors, truth)
        wanted = jax.nn.one_hot(truth.classes[objects], rows.classes.shape[1]) * positive[:, None]
        errors = shifts(anchors, rows.boxes) - shifts(anchors, truth.boxes[objects])
        weights = matmul(wanted, balance.class_weights)
        places = (weights * optax.huber_loss(errors / jnp.array(_VARIANCES)).sum(1)).sum()
        if self.has_rivals:
            return (places + _multibox_loss(rows.classes, wanted, weights)) / _NEGATIVES
        losses = assignment.cross_entropy(rows.classes, wanted) * jnp.square(rows.classes - wanted)
        shares = jnp.where(wanted, _ALPHA, 1 - _ALPHA) * balance.class_weights
        return places / 4 + (losses * shares).sum()


def assign(anchors: Array, truth: Truth) -> tuple[Array, Array]:
    """An object takes the anchors that overlap it by half, and before all its best one."""
    shared = assignment.overlaps(truth, anchors)
    is_best = (shared >= shared.max(1, keepdims=True)) & (shared > 0)
    return assignment.settled(is_best | (shared >= _LEAST_OVERLAP), shared + is_best)


def _multibox_loss(scores: Array, wanted: Array, weights: Array) -> Array:
    """Only the hardest of the background counts, at three anchors for each one of an object."""
    positive = wanted.any(1)
    background = assignment.cross_entropy(scores.sum(1).clip(max=1), 0) * ~positive
    (ranked,) = assignment.largest(lax.stop_gradient(background)[None], _MOST_NEGATIVES)
    least = ranked[jnp.minimum(_NEGATIVES * positive.sum().clip(1), len(ranked)) - 1]
    own = -weights * (wanted * assignment.log(scores)).sum(1)
    return (own + background * (background >= least)).sum()


HEADS = {("detect", name): _Head for name in DECODERS}
