"""Detectors with an output for each stride, most of whose anchors only the app knows."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from jaxnn import heads
from jaxnn.errors import Error
from jaxnn.layers.boxes import from_anchors
from jaxnn.tasks.preprocessing import IMAGENET, UNIT
from jaxnn.tasks.readings import anchors
from jaxnn.tasks.readings.reading import (
    STRIDES,
    ULTRALYTICS,
    Candidates,
    Evidence,
    Outputs,
    Reading,
    Size,
    Sizes,
    are_probabilities,
    cells,
    corners,
    counted,
    follows,
    grid,
    is_softmax,
    maps_of,
    sigmoid,
    sure,
)

DECODERS = "yolov5", "yolov5-face", "yolo-fastest-v2", "fastestdet", "nanodet", "ssd"
NANODET: Any = {"takes": IMAGENET.in_order("bgr"), "threshold": 0.35}
FACE_POINTS = slice(5, 15)
"""YOLOv5-face has five landmarks between an anchor's objectness and its one class."""

_COCO_ANCHORS: Sizes = tuple(heads.YOLOV5_ANCHORS.values())
_FACE_ANCHORS = (
    ((4, 5), (8, 10), (13, 16)),
    ((23, 29), (43, 55), (73, 105)),
    ((146, 217), (231, 300), (335, 433)),
)
_FASTEST_V2_STRIDES = 16, 32
_FASTEST_V2_ANCHORS = (
    ((12.64, 19.39), (37.88, 51.48), (55.71, 138.31)),
    ((126.91, 78.23), (131.57, 214.55), (279.92, 258.87)),
)
_FASTEST: Any = {"takes": UNIT.in_order("bgr"), "letterbox": False}
_from_anchors = jax.jit(from_anchors)


def readings(evidence: Evidence) -> Iterator[Reading]:
    outputs, size = evidence.outputs, evidence.size
    if len(outputs) > 1 and min(y.ndim for y in outputs) > 1:
        with suppress(Error):
            decode = partial(with_head, heads.nanodet)
            classes = decode(outputs, size).scores.shape[1]
            why = "it has scores and bins for each stride"
            yield Reading("detect", why, "nanodet", decode, classes, **NANODET)
        yield from _of_yolov5(evidence)
    maps = maps_of(outputs, size, _FASTEST_V2_STRIDES)
    if maps and (y := maps[0]).shape[-1] > 15 and are_probabilities(y) and is_softmax(y[..., 15:]):
        why, classes = "each cell has three anchors and a softmax", y.shape[-1] - 15
        found = Reading("detect", why, "yolo-fastest-v2", None, classes, threshold=0.3, **_FASTEST)
        yield _anchored(found, _fastest_v2, evidence, [3, 3], _FASTEST_V2_ANCHORS)
    maps = maps_of(outputs, size, [16])
    if (
        maps
        and maps[0].shape[-1] > 5
        and are_probabilities(maps[0][..., 0])
        and is_softmax(maps[0][..., 5:])
    ):
        why, classes = "each cell has an objectness, a box and a softmax", maps[0].shape[-1] - 5
        yield Reading("detect", why, "fastestdet", _fastestdet, classes, threshold=0.65, **_FASTEST)
    if (pair := boxes_and_scores(outputs)) and has_corners(pair[0]):
        why = "it gives corners and a softmax for each anchor"
        yield Reading("detect", why, "ssd", _ssd, pair[1].shape[1] - 1, letterbox=False)


def _anchored(
    reading: Reading, decode: Any, evidence: Evidence, counts: list[int], usual: Sizes
) -> Reading:
    """With the description's anchors, or else with the usual ones, which photos must confirm."""
    if sizes := anchors.stated(evidence.graph, counts):
        return replace(reading, decode=partial(decode, sizes))
    if list(map(len, usual)) != counts:
        return replace(reading, decode=_without_anchors)
    why = f"{reading.why}, and the anchors' usual sizes are checked on the photos"
    return replace(reading, why=why, decode=partial(decode, usual), assumed_anchors=usual)


def _without_anchors(*_: Any) -> Candidates:
    raise anchors.request()


@cache
def _jitted(head: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(head, static_argnums=1)


def with_head(head: Callable[..., Any], outputs: Outputs, size: Size) -> Candidates:
    boxes, scores = _jitted(head)(list(outputs), size)
    return Candidates(np.asarray(boxes), np.asarray(scores).T)


def _of_yolov5(evidence: Evidence) -> Iterator[Reading]:
    levels = list(_levels(evidence.outputs, evidence.size).values())
    if not levels or (width := levels[0].shape[-1]) < 6:
        return
    base = Reading("detect", "", "yolov5", likely=not evidence.has_heads(64), **ULTRALYTICS)
    counts, asked = list(map(len, levels)), dict(evidence.graph.metadata).get("task")
    # Trained classes share about one chance, while offsets of landmarks give half a chance each.
    are_classes = sigmoid(levels[0][..., 5:]).sum(-1).mean() < max(3, 0.3 * (width - 5))
    if are_classes or asked in ("yolov5", "detect") or len(evidence.graph.labels) == width - 5:
        why = f"each anchor has a raw box, an objectness and {counted(width - 5)}"
        found = replace(base, why=why, classes=width - 5)
        yield _anchored(found, _yolov5, evidence, counts, _COCO_ANCHORS)
    elif width == FACE_POINTS.stop + 1:
        why = "each anchor has a raw box, an objectness, five landmarks and a class"
        found = replace(base, task="pose", why=why, decoder="yolov5-face", classes=1)
        yield _anchored(found, _yolov5_face, evidence, counts, _FACE_ANCHORS)


def _levels(outputs: Outputs, size: Size) -> dict[int, np.ndarray]:
    """By stride, `(anchors, cells, values)`. A head may also give maps, or keep a grid's axes."""
    for strides in STRIDES:
        if (maps := maps_of(outputs, size, strides)) and maps[0].shape[-1] % 3 == 0:
            outputs = [y.reshape(-1, 3, y.shape[-1] // 3).swapaxes(0, 1) for y in maps]
    tables = [y.reshape(len(y), -1, y.shape[-1]) for y in outputs if y.ndim > 2]
    by_cells = {y.shape[1]: y for y in tables if y.shape[-1] == tables[0].shape[-1]}
    counts = {stride: int(np.prod(grid(size, stride))) for stride in (4, 8, 16, 32, 64)}
    levels = {stride: by_cells.pop(n) for stride, n in counts.items() if n in by_cells}
    return levels if len(levels) == len(outputs) else {}


@cache
def _yolov5_with(strides: tuple[int, ...], sizes: Sizes) -> Callable[..., Any]:
    return partial(heads.yolov5, anchors=dict(zip(strides, sizes)))


def _yolov5(sizes: Sizes, outputs: Outputs, size: Size) -> Candidates:
    levels = _levels(outputs, size)
    found = with_head(_yolov5_with(tuple(levels), sizes), list(levels.values()), size)
    each = (np.repeat(own, y.shape[1], 0) for own, y in zip(sizes, levels.values()))
    return replace(found, anchors=np.concatenate(list(each)))


def _yolov5_face(sizes: Sizes, outputs: Outputs, size: Size) -> Candidates:
    levels = _levels(outputs, size)
    found = _yolov5(sizes, [np.delete(y, FACE_POINTS, -1) for y in levels.values()], size)
    points = []
    for own, (stride, y) in zip(sizes, levels.items()):
        offsets = y[..., FACE_POINTS].reshape(len(y), -1, 5, 2) * np.array(own)[:, None, None]
        points.append((offsets + stride * cells(grid(size, stride))[:, None]).reshape(-1, 5, 2))
    return replace(found, keypoints=sure(np.concatenate(points)))


def _fastest_v2(sizes: Sizes, outputs: Outputs, size: Size) -> Candidates:
    boxes, scores, each = [], [], []
    maps = maps_of(outputs, size, _FASTEST_V2_STRIDES)
    for y, stride, own in zip(maps, _FASTEST_V2_STRIDES, sizes):
        rows = y.reshape(-1, y.shape[-1])
        shares, places = rows[:, :12].reshape(-1, 3, 4), cells(y.shape[:2])[:, None]
        boxes.append(np.reshape(_from_anchors(shares, places, stride, np.array(own)), (-1, 4)))
        scores.append((rows[:, 12:15, None] * rows[:, None, 15:]).reshape(3 * len(rows), -1))
        each.append(np.tile(own, (len(rows), 1)))
    return Candidates(np.concatenate(boxes), np.concatenate(scores), anchors=np.concatenate(each))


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
