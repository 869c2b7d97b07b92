"""Detectors that pick their own boxes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from jaxnn.core import forms
from jaxnn.tasks.readings.reading import (
    ULTRALYTICS,
    Candidates,
    Evidence,
    Outputs,
    Reading,
    Size,
    in_pixels,
)

DECODERS = "ssd", "yolo-end-to-end"
_MOST_CLASSES = 2**16
_FOR_METRICS = 0.1
"""A layer's own threshold below this was set for measuring mAP, and an app applies another."""


def readings(evidence: Evidence) -> Iterator[Reading]:
    graph, (table, *others) = evidence.graph, evidence.outputs
    for node in graph.nodes:
        is_last = node.outputs and set(node.outputs) <= set(graph.outputs)
        if not is_last or not isinstance(form := graph.form(node), forms.Detection):
            continue
        places, is_ssd = list(map(graph.outputs.index, node.outputs)), form.family == "ssd"
        why, decoder = f"it ends in {node.op.kind}", "ssd" if is_ssd else None
        base = Reading("detect", why, decoder, suppression=None, letterbox=False)
        if (rows := form.most_boxes) is None:
            base = replace(base, decode=partial(_ncnn, place=places[0]), first_class=1)
            rows = len(evidence.outputs[places[0]])
        else:
            base = replace(base, decode=partial(_tflite, places=places))
        base = replace(base, classes=form.classes or None)
        yield _limited(base, form.threshold, 0.5 if is_ssd else 0.25, rows)
    sorts = any(isinstance(graph.form(node), forms.TopK) for node in graph.nodes)
    if sorts and not others and table.shape[1:] == (6,):
        why = "it picks its best rows of six itself"
        found = Reading("detect", why, "yolo-end-to-end", _end_to_end, **ULTRALYTICS)
        yield replace(found, suppression=None, most_boxes=len(table))


def _limited(reading: Reading, own: float, usual: float, rows: int) -> Reading:
    return replace(reading, threshold=own if own >= _FOR_METRICS else usual, most_boxes=rows)


def _rows(boxes: np.ndarray, labels: np.ndarray, scores: np.ndarray) -> Candidates:
    labels = np.rint(labels)
    used = (labels >= 0) & (labels < _MOST_CLASSES) & (scores > 0)
    table = np.zeros((used.sum(), int(labels[used].max(initial=0)) + 1), np.float32)
    table[np.arange(len(table)), labels[used].astype(int)] = scores[used]
    return Candidates(boxes[used], table)


def _ncnn(outputs: Outputs, size: Size, *, place: int) -> Candidates:
    rows = outputs[place] if outputs[place].shape[1:] == (6,) else np.zeros((0, 6))
    return _rows(rows[:, 2:] * np.tile(size[::-1], 2), rows[:, 0], rows[:, 1])


def _tflite(outputs: Outputs, size: Size, *, places: Sequence[int]) -> Candidates:
    boxes, labels, scores, count = (outputs[place] for place in places)
    scores = np.where(np.arange(len(scores)) < count.item(), scores, 0)
    return _rows(boxes[:, [1, 0, 3, 2]] * np.tile(size[::-1], 2), labels, scores)


def _end_to_end(outputs: Outputs, size: Size) -> Candidates:
    return _rows(in_pixels(outputs[0][:, :4], size), outputs[0][:, 5], outputs[0][:, 4])
