"""From the float to a quantised form of a TFLite graph."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from jaxnn.core import (
    Builder,
    Feeds,
    Graph,
    Model,
    NetWeights,
    Node,
    QuantizationOptions,
    Source,
    Tensor,
    map_nodes,
    signatures,
)
from jaxnn.errors import Error, located, quoted, require, warn
from jaxnn.formats.tflite.quantizer import specification as spec
from jaxnn.formats.tflite.quantizer import weights as stored
from jaxnn.formats.tflite.quantizer.pixels import Pixels, needs_baking
from jaxnn.formats.tflite.quantizer.types import dequantize
from jaxnn.ops.tflite.arithmetic import DEQUANTIZE, QUANTIZE
from jaxnn.quantization.calibration import streamed
from jaxnn.quantization.int4 import Rounder
from jaxnn.quantization.planning import Calibration, check_weights


def quantize(model: Model, samples: Iterator[Feeds] | None, options: QuantizationOptions) -> Model:
    graph, weights = dequantize(*model)  # Its weights may be int8 already.
    with located(graph.source):
        check_weights(graph, weights)
        if options.scheme in ("dynamic", "weights"):
            result = _weights_only(graph, weights, options)
            require(result != graph, "has no layer left to quantise")
            return result, weights
        feeds, scales = streamed(graph, weights, samples or ()), dict[str, Any]()
        if options.scheme == "int4":
            free = (node for node in graph.nodes if node.name not in options.keep_float)
            kinds = {n.name: n.op.kind for n in free if spec.rule(n.op)}
            narrow = {name: spec.INT4[kind] for name, kind in kinds.items() if kind in spec.INT4}
            feeds = (rounder := Rounder(graph, weights, narrow)).watching(feeds)
        graph, layers, encodings = _calibrated(graph, weights, feeds, options)
        if options.scheme == "int4":
            weights, scales = rounder.result()
    if others := signatures.other_names(graph):
        warn(
            f"{graph.source}: the samples are for one signature, so {quoted(others)} stay in float"
        )
    graph = map_nodes(
        graph, lambda n: _rounded(n, weights, options) if n.op.kind in stored.TABLES else n
    )
    return _Converter(graph, weights, encodings, options.io_type).convert(layers, scales)


def _calibrated(
    graph: Graph, weights: NetWeights, samples: Iterable[Feeds], options: QuantizationOptions
) -> tuple[Graph, set[str], dict[str, Tensor]]:
    """The graph with its new description, the layers to make int8, and their blobs' encodings."""
    if options.io_type == "uint8" and needs_baking(graph):
        raise Error(
            "a uint8 input is RGB pixels, and one scale cannot give this model's mean, norm and "
            "order: start from the file of `jaxnn convert --bake`"
        )
    float_ends, pixels = options.io_type == "float32", Pixels(graph)
    feeds = samples if float_ends else pixels.watching(samples)
    calibration = Calibration((graph, weights), feeds, options)
    graph, of_pixels = (graph, {}) if float_ends else pixels.settled()
    return graph, *calibration.result(of_pixels)


def _rounded(node: Node, weights: NetWeights, options: QuantizationOptions) -> Node:
    """With int8 kernels, and still in floats."""
    if node.name in options.keep_float or node.constant or node.op.unsupported:
        return node
    own = weights.get(node.name, {})
    return replace(node, op=stored.for_floats(node.op, own, dynamic=options.scheme == "dynamic"))


def _weights_only(graph: Graph, weights: NetWeights, options: QuantizationOptions) -> Graph:
    rounded = partial(_rounded, weights=weights, options=options)
    siblings = tuple(map_nodes(entry, rounded) for entry in graph.siblings)
    return map_nodes(graph, rounded, siblings=siblings)


class _Converter:
    """Gives each operator its inputs in the types that it needs, and converts each blob once."""

    def __init__(
        self, graph: Graph, weights: NetWeights, encodings: Mapping[str, Tensor], io_type: str
    ) -> None:
        self._graph, self._weights, self._encodings, self._io_type = (
            graph,
            weights,
            encodings,
            io_type,
        )
        self._builder = Builder(graph, weights)
        self._forms: dict[str, list[tuple[str, Tensor]]] = {}
        """For each blob, its names and types, first the one that is computed."""

    def convert(self, layers: set[str], scales: Mapping[str, Any]) -> Model:
        """`scales` has those of the kernels of four bits."""
        graph = self._graph
        for name in graph.inputs:
            self._forms[name] = [(name, graph.tensor(name).with_encoding_of(self._outer(name)))]
        for node in graph.nodes:
            self._builder.append(self._node(node, node.name in layers, scales.get(node.name)))
        for name in graph.outputs:
            self._get(name, self._outer(name))
        unread = tuple(
            (name, self._forms[name][0][1]) for name, _ in graph.input_types if name in graph.inputs
        )
        return self._builder.finish(input_types=unread)

    def _outer(self, blob: str) -> Tensor:
        """The encoding of an input or an output of the file."""
        if self._io_type == "float32" or blob not in self._encodings:
            return self._graph.tensor(blob)
        own = self._encodings[blob]
        return (
            own
            if self._io_type == "int8"
            else replace(own, dtype="uint8", zero_points=(own.zero_points[0] + 128,))
        )

    def _added(self, blob: str, encoding: Tensor) -> tuple[str, Tensor]:
        forms, tensor = (
            self._forms.setdefault(blob, []),
            self._graph.tensor(blob).with_encoding_of(encoding),
        )
        is_named = (
            tensor.encodes_like(self._outer(blob)) if blob in self._graph.outputs else not forms
        )
        if not is_named:
            blob = self._builder.names.fresh(f"{blob}_{tensor.dtype}")
            tensor = replace(tensor, name=blob.encode())
        forms.append((blob, tensor))
        return blob, tensor

    def _get(self, blob: str, encoding: Tensor) -> tuple[str, Tensor]:
        for name, tensor in self._forms[blob]:
            if tensor.encodes_like(encoding):
                return name, tensor
        (source, before), (name, after) = self._forms[blob][0], self._added(blob, encoding)
        op = (QUANTIZE if after.quantized else DEQUANTIZE).of(before, results=[after])
        self._builder.add(op, source, name=f"{blob}/{op.kind.lower()}", outputs=[name])
        return name, after

    def _node(self, node: Node, in_int8: bool, scales: Any) -> Node:
        def wanted(blob: str) -> Tensor:
            if not in_int8 or not self._graph.tensor(blob).is_real:
                return self._graph.tensor(blob)
            return self._encodings[node.outputs[0] if node.op.kind in spec.JOINING else blob]

        inputs = [self._get(name, wanted(name)) for name in node.inputs]
        outputs = [self._added(name, wanted(name)) for name in node.outputs]
        op: Any = node.op
        pending = (tensor for _, tensor in inputs)
        operands = (next(pending) if t and t.source is Source.COMPUTED else t for t in op.operands)
        op = replace(op, operands=tuple(operands), results=tuple(tensor for _, tensor in outputs))
        if in_int8:
            op = stored.for_integers(op, self._weights.get(node.name, {}), scales)
        return replace(
            node, op=op, inputs=tuple(n for n, _ in inputs), outputs=tuple(n for n, _ in outputs)
        )
