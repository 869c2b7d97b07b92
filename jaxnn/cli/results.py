"""What a net's outputs mean, judged by its last layer and by their shapes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxnn import heads
from jaxnn.errors import Error
from jaxnn.layers.multiclass import multiclass_nms
from jaxnn.net import Net, unpack
from jaxnn.ops.ncnn.detection import Detector

Outputs = Sequence[Array]
Head = Callable[[Outputs, Sequence[int]], tuple[Array, Array]]

_HEADS: list[Head] = [heads.nanodet, heads.yolov5, lambda ys, size: heads.yolov8(ys[0], size)]
_HEAD_THRESHOLD, _OVERLAP, _MOST_BOXES = 0.35, 0.5, 300


@dataclass(frozen=True)
class Finder:
    """Gives rows of class, score and a box in the pixels of the net's input."""

    rows: Callable[[Outputs], Array]
    letterbox: bool
    first_class: int


def finder(net: Net, shape: Sequence[int], threshold: float | None) -> Finder | None:
    """How to get boxes from the net at an input shape, if it is a detector."""
    if len(shape) != 3 or len(net.inputs) != 1:
        return None
    size = tuple(shape[1:])
    for node in unpack(net)[0].nodes:
        if isinstance(node.op, Detector) and node.outputs[0] in net.outputs:
            rows = partial(_from_layer, net.outputs.index(node.outputs[0]), size, threshold or 0)
            return Finder(rows, letterbox=False, first_class=1)
    outputs = jax.tree.leaves(jax.eval_shape(net, jax.ShapeDtypeStruct(shape, np.float32)))
    for head in _HEADS:
        with suppress(Error):
            floor = _HEAD_THRESHOLD if threshold is None else threshold
            decode = jax.jit(partial(_from_head, head, size, floor))
            decode.eval_shape(outputs)
            return Finder(decode, letterbox=True, first_class=0)
    return None


def _from_layer(index: int, size: Sequence[int], threshold: float, outputs: Outputs) -> Any:
    rows = np.asarray(outputs[index])
    return rows[rows[:, 1] >= threshold] * [1, 1, *size[::-1], *size[::-1]]


def _from_head(head: Head, size: Sequence[int], threshold: float, outputs: Outputs) -> Array:
    boxes, scores = head(outputs, size)
    found = multiclass_nms(
        boxes[None],
        scores[None],
        score_threshold=threshold,
        nms_top_k=-1,
        keep_top_k=_MOST_BOXES,
        nms_threshold=_OVERLAP,
        background_label=-1,
    )
    return found.rows[0]


def _scored(index: int, score: float, labels: Sequence[str], first: int = 0) -> dict[str, Any]:
    # A list that starts with the background already counts it.
    position = index if labels and "background" in labels[0].lower() else index - first
    label = labels[position] if 0 <= position < len(labels) else None
    return {"class": index, "label": label, "score": float(score) if np.isfinite(score) else None}


def detections(
    rows: np.ndarray, boxes: np.ndarray, labels: Sequence[str], first_class: int
) -> list[dict[str, Any]]:
    return [
        _scored(int(rows[i, 0]), rows[i, 1], labels, first_class)
        | {"box": [round(float(x), 1) for x in boxes[i]]}
        for i in np.argsort(-rows[:, 1], kind="stable")
        if rows[i, 0] >= 0
    ]


def top_classes(outputs: Outputs, labels: Sequence[str], count: int) -> list[dict[str, Any]] | None:
    if len(outputs) > 1 or outputs[0].size != max(outputs[0].shape):
        return None
    scores = np.ravel(outputs[0])
    return [_scored(int(i), scores[i], labels) for i in np.argsort(-scores, kind="stable")[:count]]
