"""Detectors with an output for each stride, most of whose anchors only the app knows."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from jaxnn import heads
from jaxnn.errors import Error
from jaxnn.tasks.readings.reading import (
    Candidates,
    Evidence,
    Outputs,
    Reading,
    Size,
    are_probabilities,
    cells,
    corners,
    follows,
    is_softmax,
    maps_of,
    sigmoid,
)

_FASTEST_V2_ANCHORS = {
    16: ((12.64, 19.39), (37.88, 51.48), (55.71, 138.31)),
    32: ((126.91, 78.23), (131.57, 214.55), (279.92, 258.87)),
}
_USUAL = "taken to be of the sizes that it has for COCO"


def readings(evidence: Evidence) -> Iterator[Reading]:
    outputs, size = evidence.outputs, evidence.size
    if len(outputs) > 1 and min(y.ndim for y in outputs) > 1:
        with suppress(Error):
            decode = partial(with_head, heads.nanodet)
            why, classes = (
                "it has scores and bins for each stride",
                decode(outputs, size).scores.shape[1],
            )
            yield Reading("detect", why, "nanodet", decode, classes)
        with suppress(Error):
            classes = _yolov5(outputs, size).scores.shape[1]
            why, likely = f"each cell has three raw anchors, {_USUAL}", not evidence.has_heads(64)
            yield Reading("detect", why, "yolov5", _yolov5, classes, likely=likely)
    maps = maps_of(outputs, size, list(_FASTEST_V2_ANCHORS))
    if (
        maps
        and maps[0].shape[-1] > 15
        and are_probabilities(maps[0])
        and is_softmax(maps[0][..., 15:])
    ):
        why, classes = (
            f"each cell has three anchors and a softmax, {_USUAL}",
            maps[0].shape[-1] - 15,
        )
        yield Reading("detect", why, "yolo-fastest-v2", _fastest_v2, classes, letterbox=False)
    maps = maps_of(outputs, size, [16])
    if (
        maps
        and maps[0].shape[-1] > 5
        and are_probabilities(maps[0][..., 0])
        and is_softmax(maps[0][..., 5:])
    ):
        why, classes = "each cell has an objectness, a box and a softmax", maps[0].shape[-1] - 5
        yield Reading(
            "detect", why, "fastestdet", _fastestdet, classes, letterbox=False, threshold=0.65
        )
    if (pair := boxes_and_scores(outputs)) and has_corners(pair[0]):
        why = "it gives corners and a softmax for each anchor"
        yield Reading("detect", why, "ssd", _ssd, pair[1].shape[1] - 1, letterbox=False)


@cache
def _jitted(head: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(head, static_argnums=1)


def with_head(head: Callable[..., Any], outputs: Outputs, size: Size) -> Candidates:
    boxes, scores = _jitted(head)(list(outputs), size)
    return Candidates(np.asarray(boxes), np.asarray(scores).T)


def _yolov5(outputs: Outputs, size: Size) -> Candidates:
    """A head may give the maps of its convolutions, or keep the two axes of each grid."""
    maps = maps_of(outputs, size, list(heads.YOLOV5_ANCHORS))
    if maps and maps[0].shape[-1] % 3 == 0:
        outputs = [y.reshape(-1, 3, y.shape[-1] // 3).swapaxes(0, 1) for y in maps]
    return with_head(heads.yolov5, [y.reshape(len(y), -1, y.shape[-1]) for y in outputs], size)


def _fastest_v2(outputs: Outputs, size: Size) -> Candidates:
    boxes, scores = [], []
    maps = maps_of(outputs, size, list(_FASTEST_V2_ANCHORS))
    for y, (stride, anchors) in zip(maps, _FASTEST_V2_ANCHORS.items()):
        rows = y.reshape(-1, y.shape[-1])
        doubled = 2 * rows[:, :12].reshape(-1, 3, 4)
        centers = (cells(y.shape[:2])[:, None] + doubled[..., :2] - 0.5) * stride
        boxes.append(corners(centers, doubled[..., 2:] ** 2 * anchors).reshape(-1, 4))
        scores.append((rows[:, 12:15, None] * rows[:, None, 15:]).reshape(3 * len(rows), -1))
    return Candidates(np.concatenate(boxes), np.concatenate(scores))


def _fastestdet(outputs: Outputs, size: Size) -> Candidates:
    (y,) = maps_of(outputs, size, [16])
    rows = y.reshape(-1, y.shape[-1])
    centers = (cells(y.shape[:2]) + np.tanh(rows[:, 1:3])) / y.shape[1::-1]
    boxes = corners(centers, sigmoid(rows[:, 3:5])) * np.tile(size[::-1], 2)
    best = rows[:, 5:] == rows[:, 5:].max(1, keepdims=True)
    return Candidates(boxes, best * rows[:, 5:] ** 0.4 * rows[:, :1] ** 0.6)


def boxes_and_scores(outputs: Outputs) -> Outputs:
    """If they are four numbers and a softmax for each anchor, in either order."""
    for pair in (outputs, outputs[::-1]) if [y.ndim for y in outputs] == [2, 2] else ():
        if pair[0].shape == (len(pair[1]), 4) and is_softmax(pair[1]):
            return pair
    return ()


def has_corners(boxes: np.ndarray) -> bool:
    return bool(np.mean(boxes[:, 2:] > boxes[:, :2]) > 0.99) and follows(boxes[:, 2], boxes[:, 0])


def _ssd(outputs: Outputs, size: Size) -> Candidates:
    """Its first class is the background."""
    boxes, scores = boxes_and_scores(outputs)
    return Candidates(boxes * np.tile(size[::-1], 2), scores[:, 1:])
