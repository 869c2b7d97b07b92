"""The last layers of a YOLO, and the boxes that their raw outputs stand for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.core import Graph, Shape, forms
from jaxnn.errors import Error, require
from jaxnn.layers.boxes import from_anchors, from_distributions
from jaxnn.net import Net, derive
from jaxnn.passes.dataflow import heads
from jaxnn.passes.unfuse import unfused
from jaxnn.tasks import recognition
from jaxnn.tasks.readings.reading import Candidates, as_image, cells

BINS = 16
_FIELDS = 5
"""Before its classes, an anchor of YOLOv5 has a box and an objectness."""


class Level(NamedTuple):
    stride: int
    classes: str
    """The layer that scores the classes. In YOLOv5 it gives the boxes too."""
    boxes: str | None = None
    anchors: tuple[tuple[float, ...], ...] = ()
    """The widths and heights of YOLOv5's anchors, in pixels."""


class Rows(NamedTuple):
    """The raw outputs for one photo, with a row for each anchor."""

    sides: Array
    """The logits of `(4, BINS)` distances or, for YOLOv5, of a box and an objectness."""
    classes: Array
    boxes: Array
    centers: np.ndarray
    strides: np.ndarray
    anchors: np.ndarray | None = None


@dataclass(frozen=True)
class Head:
    levels: tuple[Level, ...]

    @property
    def layers(self) -> list[str]:
        return [name for level in self.levels for name in (level.boxes, level.classes) if name]

    def cut(self, net: Net) -> Net:
        """The net up to the raw outputs."""
        net = _with_raw_outputs(net)
        return net.cut(_blobs(net.graph, self.layers))

    def rows(self, graph: Graph, outputs: Sequence[Any]) -> Rows:
        """From the outputs of the `cut` net, whose graph that is."""
        named = zip(self.layers, graph.outputs, outputs)
        maps = {layer: as_image(graph, y, blob) for layer, blob, y in named}
        levels = [_rows(level, maps) for level in self.levels]
        return jax.tree.map(_joined, *levels)

    def mixture(self, classes: np.ndarray) -> dict[str, np.ndarray]:
        """For each layer that scores classes, the matrix that mixes those and keeps the rest."""
        if not (count := len(self.levels[0].anchors)):
            return dict.fromkeys((level.classes for level in self.levels), classes)
        anchor = np.pad(classes, (_FIELDS, 0))
        anchor[:_FIELDS, :_FIELDS] = np.eye(_FIELDS)
        return dict.fromkeys(self.layers, np.kron(np.eye(count, dtype=np.float32), anchor))


def _joined(*parts: Any) -> Any:
    return (np if isinstance(parts[0], np.ndarray) else jnp).concatenate(parts)


def _rows(level: Level, maps: dict[str, Any]) -> Rows:
    y = maps[level.classes]
    corners = cells(y.shape[:2]).repeat(len(level.anchors) or 1, 0)
    strides, y = np.full((len(corners), 1), level.stride, np.float32), y.reshape(len(corners), -1)
    centers = (corners + 0.5) * strides
    if level.boxes:
        sides = maps[level.boxes].reshape(-1, 4, BINS)
        return Rows(sides, y, from_distributions(sides, corners + 0.5, strides), centers, strides)
    anchors = np.resize(np.array(level.anchors, np.float32), corners.shape)
    boxes = from_anchors(jax.nn.sigmoid(y[:, :4]), corners, strides, anchors)
    return Rows(y[:, :_FIELDS], y[:, _FIELDS:], boxes, centers, strides, anchors)


def _with_raw_outputs(net: Net) -> Net:
    """ncnn's optimiser fuses a sigmoid into the layer before it, whose logits a loss needs."""
    graph, sigmoid = net.graph, forms.Activation("sigmoid")
    fused = {node.name for node in graph.nodes if graph.form(node).activation == sigmoid}
    return derive(net, unfused(graph, fused.intersection(heads(graph))))


def _blobs(graph: Graph, layers: Sequence[str]) -> list[str]:
    blobs = {node.name: node.outputs[0] for node in graph.nodes if node.outputs}
    return [blobs[name] for name in layers]


def find(net: Net, decoder: str | None, x: np.ndarray, size: Shape) -> Head:
    """The head, once made-up outputs of it have given the same boxes as the rest of the net."""
    probe = _Probe(_with_raw_outputs(net.dequantized()), decoder, x, size)
    for head in _candidates(probe, probe.reading.classes or 0):
        if probe.agrees_with(head):
            return head
    raise Error(f"its last layers do not give boxes as those of {decoder} do")


class _Probe:
    """Feeds the layers after the head."""

    def __init__(self, net: Net, decoder: str | None, x: np.ndarray, size: Shape) -> None:
        self.net, self.size, self._x = net, size, x
        layers = heads(net.graph)
        raw = net.cut(blobs := _blobs(net.graph, layers))
        self._graph, self._blobs = raw.graph, dict(zip(layers, blobs))
        ys = jax.tree.leaves(jax.eval_shape(raw, x))
        require(all(y.ndim == 3 for y in ys), "its last layers are not convolutions")
        self.zeros = {layer: np.zeros(y.shape, np.float32) for layer, y in zip(layers, ys)}
        self.reading = recognition.read(net.graph, self._run(self.zeros), size, decoder)

    def view(self, layer: str, y: np.ndarray) -> np.ndarray:
        return as_image(self._graph, y, self._blobs[layer])

    def _run(self, outputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        feeds = {self._blobs[layer]: y for layer, y in outputs.items()}
        ys = self.net.extract({self.net.inputs[0]: self._x, **feeds}, self.net.outputs)
        return [np.asarray(ys[name]) for name in self.net.outputs]

    def decode(self, outputs: dict[str, np.ndarray]) -> Candidates:
        assert self.reading.decode
        return self.reading.decode(self._run(outputs), self.size)

    def anchors(self, layers: Sequence[str], width: int) -> list[tuple[tuple[float, ...], ...]]:
        """With logits of 0, a box is its anchor. Each anchor is known by a score of its own."""
        outputs, counts = {layer: self.zeros[layer].copy() for layer in layers}, [0]
        for layer, y in outputs.items():
            objectness = self.view(layer, y)[..., _FIELDS - 1 :: width]
            counts.append(counts[-1] + objectness.shape[-1])
            objectness[:] = np.arange(*counts[-2:]) / 4
        found = self.decode(outputs)
        scores = 0.5 / (1 + np.exp(-np.arange(counts[-1]) / 4))
        rows = abs(found.scores[:, :1] - scores).argmin(0)
        sizes = [tuple((box[2:] - box[:2]).tolist()) for box in found.boxes[rows]]
        return [tuple(sizes[start:stop]) for start, stop in pairwise(counts)]

    def agrees_with(self, head: Head) -> bool:
        rng = np.random.default_rng(0)
        outputs: dict[str, Any] = {
            layer: rng.standard_normal(y.shape, np.float32) for layer, y in self.zeros.items()
        }
        for level in head.levels:
            outputs[level.classes] -= 1
        graph = replace(self._graph, outputs=tuple(self._blobs[name] for name in head.layers))
        rows = jax.jit(partial(head.rows, graph))([outputs[name] for name in head.layers])
        scores = jax.nn.sigmoid(rows.classes) * (
            1 if rows.anchors is None else jax.nn.sigmoid(rows.sides[:, -1:])
        )
        found = self.decode(outputs)
        side = max(self.size)
        return _is_alike(rows.boxes / side, found.boxes / side) and _is_alike(scores, found.scores)


def _is_alike(ours: Any, theirs: np.ndarray) -> bool:
    """In any order of rows. A file's constants may have been rounded to 8 bits."""
    return ours.shape == theirs.shape and abs(np.sort(ours, 0) - np.sort(theirs, 0)).mean() < 0.01


def _candidates(probe: _Probe, classes: int) -> list[Head]:
    shapes = {layer: probe.view(layer, y).shape for layer, y in probe.zeros.items()}
    order = sorted(shapes, key=lambda layer: (-shapes[layer][0], shapes[layer][-1] != 4 * BINS))
    groups = [list(group) for _, group in groupby(order, lambda layer: shapes[layer][0])]
    strides = [2 ** round(math.log2(probe.size[0] / shapes[group[0]][0])) for group in groups]
    widths = {tuple(shapes[layer][-1] for layer in group) for group in groups}
    if widths == {(4 * BINS, classes)}:  # With 64 classes, either layer may give the boxes.
        turns = [groups, *[[group[::-1] for group in groups]] * (classes == 4 * BINS)]
        return [Head(tuple(Level(n, b, a) for n, (a, b) in zip(strides, each))) for each in turns]
    if widths == {(3 * (_FIELDS + classes),)}:
        anchors = probe.anchors(order, _FIELDS + classes)
        return [Head(tuple(Level(n, a, None, b) for n, a, b in zip(strides, order, anchors)))]
    return []
