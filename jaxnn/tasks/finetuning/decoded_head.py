"""A head that is trained through the decoder of its family, however the file lays it out."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import scipy
from jax import Array

from jaxnn.core import Graph, Shape, forms
from jaxnn.core.execution import execute
from jaxnn.data.datasets.dataset import Dataset
from jaxnn.errors import require
from jaxnn.net import Net, derive, unpack
from jaxnn.passes.dataflow import heads
from jaxnn.passes.unfuse import unfused
from jaxnn.tasks import recognition
from jaxnn.tasks.finetuning import detector
from jaxnn.tasks.finetuning.plan import Defaults
from jaxnn.tasks.finetuning.yolo_losses import Balance, Truth
from jaxnn.tasks.readings.reading import as_image
from jaxnn.tasks.readings.rows import Decoder, Rows


class DecodedHead(detector.Head):
    """The net trains as it is up to its last kernels, whose outputs are the `maps`.

    The layers after those follow in floats, since a quantised probability has too few steps for a
    loss, and then the decoder. A family adds only `judge`.
    """

    defaults = Defaults(epochs=10, least_steps=400, rate=5e-3, batch_size=4)

    def __init__(self, net: Net, decoder: str | None, x: np.ndarray, size: Shape) -> None:
        floats = _unfused(net.dequantized())
        self.graph, self.weights = unpack(floats)
        self.layers, self.blank, self.size = heads(self.graph), x, size
        self.blobs = _blobs(self.graph, self.layers)
        maps = jax.tree.leaves(jax.eval_shape(floats.cut(self.blobs), x))
        # A converter may have made a dense layer of a convolution on a single cell.
        require(all(y.ndim in (1, 3) for y in maps), "its last layers are not convolutions")
        self.zeros = [np.zeros(y.shape, np.float32) for y in maps]
        self.decoder = self.find_decoder(decoder)
        self.shapes: Rows = jax.eval_shape(lambda: self.rows(self.zeros, size))
        self._find_classes()

    def find_decoder(self, name: str | None) -> Any:
        """Logits of -1 show which outputs are probabilities."""
        outputs = jax.jit(self.outputs)([y - 1 for y in self.zeros])
        found = recognition.read(self.graph, list(map(np.asarray, outputs)), self.size, name).decode
        require(isinstance(found, Decoder), f"its last layers do not give boxes as {name}'s do")
        return found

    def outputs(self, maps: Sequence[Any], names: Sequence[str] = ()) -> list[Array]:
        """The net's, or the named blobs. The blank input only gives sizes, as to prior boxes."""
        feeds = {self.graph.inputs[0]: self.blank, **dict(zip(self.blobs, maps))}
        return execute(self.graph, self.weights, feeds, names or self.graph.outputs)

    def rows(self, maps: Sequence[Any], size: Shape) -> Rows:
        return self.decoder.rows(self.outputs(maps), size)

    def _find_classes(self) -> None:
        """Which outputs of each layer raise the first class, and whether any lower it."""

        def score(maps: Sequence[Any], index: int) -> Array:
            return self.rows(maps, self.size).classes[:, index].sum()

        count = self.shapes.classes.shape[1]
        slopes = jax.jit(lambda maps: [jax.grad(score)(maps, n) for n in (0, -1)])(self.zeros)
        self.has_rivals = any(np.min(y) < 0 for y in jax.device_get(slopes[0]))
        self._first_classes = {}
        for layer, blob, *ends in zip(self.layers, self.blobs, *slopes):
            images = (as_image(self.graph, np.asarray(y), blob) for y in ends)
            first, last = (y.reshape(-1, y.shape[-1]).sum(0) > 0 for y in images)
            in_a_row = np.array_equal(np.flatnonzero(first) + count - 1, np.flatnonzero(last))
            require(in_a_row, f"the classes of {layer!r} are not next to each other")
            if first.any():
                self._first_classes[layer] = first

    @property
    def fast_layers(self) -> list[str]:
        return list(self._first_classes)

    def cut(self, net: Net) -> Net:
        net = _unfused(net)
        return net.cut(_blobs(net.graph, self.layers))

    def check_size(self, outputs: Any, size: Shape) -> None:
        self.rows(jax.tree.leaves(outputs), size)

    def mixture(self, classes: np.ndarray, dataset: Dataset) -> dict[str, np.ndarray]:
        def matrix(is_first: np.ndarray) -> np.ndarray:
            before, *anchors = np.split(is_first, np.flatnonzero(is_first))
            blocks = [x for own in anchors for x in (classes, np.eye(len(own) - len(classes)))]
            return scipy.linalg.block_diag(np.eye(len(before)), *blocks).astype(np.float32)

        return {layer: matrix(is_first) for layer, is_first in self._first_classes.items()}

    def loss(self, balance: Balance, graph: Graph, outputs: Any, sample: Any) -> Array:
        pixels, truth = sample
        rows = self.rows(jax.tree.leaves(outputs), pixels.shape[:2])
        return self.judge(rows, truth, balance) / balance.objects_in_a_photo

    @abstractmethod
    def judge(self, rows: Rows, truth: Truth, balance: Balance) -> Array:
        """The sum of the losses of one photo's objects and of its background."""


def _unfused(net: Net) -> Net:
    """ncnn's optimiser fuses a sigmoid into the layer before it, which may compute in 16 bits."""
    graph, sigmoid = net.graph, forms.Activation("sigmoid")
    fused = {node.name for node in graph.nodes if graph.form(node).activation == sigmoid}
    return derive(net, unfused(graph, fused.intersection(heads(graph))))


def _blobs(graph: Graph, layers: Sequence[str]) -> list[str]:
    blobs = {node.name: node.outputs[0] for node in graph.nodes if node.outputs}
    return [blobs[name] for name in layers]
