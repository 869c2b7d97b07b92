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
from jaxnn.errors import Error, warn
from jaxnn.layers.multiclass import multiclass_nms
from jaxnn.layers.nms import labelled_rows, weighted_nms
from jaxnn.loaders.labels import Labels, for_classes, without_background
from jaxnn.net import Net, unpack
from jaxnn.ops.ncnn.detection import DetectionOutput, Detector
from jaxnn.ops.tflite.detection import TFLite_Detection_PostProcess

Outputs = Sequence[Array]
Head = Callable[[Outputs, Sequence[int]], tuple[Array, Array]]

_FACE_THRESHOLD, _FACE_OVERLAP = 0.5, 0.3
_HEAD_THRESHOLD, _OVERLAP, _MOST_BOXES = 0.35, 0.5, 300


@dataclass(frozen=True)
class Decoder:
    """Gives rows of class, score and a box in the pixels of the net's input."""

    rows: Callable[[Outputs], Array]
    letterbox: bool
    first_class: int
    classes: int | None
    """How many the net tells apart, if it says."""
    has_background: bool = False
    """Whether its label map may begin with a line that is not a class."""


def decoder(net: Net, shape: Sequence[int], threshold: float | None) -> Decoder | None:
    """How to get boxes from the net at an input shape, if it is a detector."""
    if len(shape) != 3 or len(net.inputs) != 1:
        return None
    graph = unpack(net)[0]
    first = graph.dialect.is_channels_first(graph, graph.inputs[0])
    size = tuple(shape[1:] if first else shape[:2])
    floor = _HEAD_THRESHOLD if threshold is None else threshold
    for node in (node for node in graph.nodes if set(node.outputs) <= set(net.outputs)):
        places = list(map(net.outputs.index, node.outputs))
        if isinstance(node.op, Detector):
            count = node.op.num_class - isinstance(node.op, DetectionOutput)
            rows = partial(_from_layer, places[0], size, threshold or 0)
            return Decoder(rows, False, 1, count if count > 0 else None, has_background=True)
        if isinstance(node.op, TFLite_Detection_PostProcess):
            rows = partial(_from_operator, places, size, floor)
            return Decoder(rows, False, 0, node.op.num_classes, has_background=True)

    def yolov8(ys: Outputs, size: Sequence[int]) -> tuple[Array, Array]:
        return heads.yolov8(
            ys[0], size, normalized=graph.dialect.conventions(graph).get("normalized_boxes", False)
        )

    outputs = jax.tree.leaves(jax.eval_shape(net, jax.ShapeDtypeStruct(shape, np.float32)))
    faces = partial(_faces, size, _FACE_THRESHOLD if threshold is None else threshold)
    for head in (heads.nanodet, heads.yolov5, yolov8, heads.blazeface):
        decode = faces if head is heads.blazeface else partial(_from_head, head, size, floor)
        with suppress(Error):
            _, scores = jax.eval_shape(partial(head, size=size), outputs)
            return Decoder(jax.jit(decode), letterbox=True, first_class=0, classes=len(scores))
    return None


def _from_operator(
    places: list[int], size: Sequence[int], threshold: float, outputs: Outputs
) -> Any:
    corners, labels, scores = (np.asarray(outputs[place]) for place in places[:3])
    rows = np.column_stack([labels, scores, corners[:, [1, 0, 3, 2]]])
    return _from_layer(0, size, max(threshold, 1e-9), [rows])  # type: ignore[list-item]


def _faces(size: Sequence[int], threshold: float, outputs: Outputs) -> Array:
    boxes, (scores,) = heads.blazeface(outputs, size)
    limits: Any = {"iou_threshold": _FACE_OVERLAP, "score_threshold": threshold}
    kept, merged = weighted_nms(boxes, scores, max_outputs=_MOST_BOXES, **limits)
    return labelled_rows(0 * kept, scores[kept], merged, kept >= 0)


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
    label = labels[index - first] or None if 0 <= index - first < len(labels) else None
    return {"class": index, "label": label, "score": float(score) if np.isfinite(score) else None}


def _names(labels: Labels, count: int | None) -> Labels:
    names = labels if count is None else for_classes(labels, count)
    if names and count not in (None, len(names)):
        warn(f"there are {len(names)} labels for {count} classes, so the names may be wrong")
    return names


def detections(
    rows: np.ndarray, boxes: np.ndarray, labels: Labels, decoder: Decoder
) -> list[dict[str, Any]]:
    names = _names(
        without_background(labels) if decoder.has_background else labels, decoder.classes
    )
    return [
        _scored(int(rows[i, 0]), rows[i, 1], names, decoder.first_class)
        | {"box": [round(float(x), 1) for x in boxes[i]]}
        for i in np.argsort(-rows[:, 1], kind="stable")
        if rows[i, 0] >= 0
    ]


def top_classes(outputs: Outputs, labels: Labels, count: int) -> list[dict[str, Any]] | None:
    if len(outputs) > 1 or outputs[0].size != max(outputs[0].shape, default=0):
        return None
    scores = np.ravel(outputs[0])
    names = _names(labels, len(scores))
    return [_scored(int(i), scores[i], names) for i in np.argsort(-scores, kind="stable")[:count]]
