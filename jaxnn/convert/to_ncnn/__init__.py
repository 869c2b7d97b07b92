"""A TFLite graph as an ncnn one, in floats and for the declared input shapes."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from jaxnn.convert.to_ncnn import kernels, tensors  # noqa: F401
from jaxnn.convert.to_ncnn.builder import LayoutBuilder, channels_first, natural
from jaxnn.convert.to_ncnn.source import CONVERTERS, Conversion
from jaxnn.convert.tracing.expressions import Axes, arranged
from jaxnn.core import Graph, NetWeights, Node, Shape, map_nodes
from jaxnn.core.execution import LayerError, declared_feeds, infer_shapes
from jaxnn.errors import Error
from jaxnn.formats.ncnn import NCNN
from jaxnn.formats.ncnn.emitter.four_axes import in_three_axes
from jaxnn.formats.ncnn.emitter.layers import sizes
from jaxnn.formats.ncnn.emitter.powers import with_any_base
from jaxnn.formats.ncnn.splits import with_splits
from jaxnn.formats.tflite.layout import is_channels_first
from jaxnn.ops.ncnn.basic import Input

__all__ = ["CONVERTERS", "to_ncnn"]
_ON_BLOCKS = "CONV_2D", "DEPTHWISE_CONV_2D", "BATCH_TO_SPACE_ND"
_PROBES = 128, 193
"""An even size and an odd one, which SAME pads differently."""


def _outer_axes(graph: Graph, name: str, shape: Shape) -> Axes:
    """The order of an input or an output: without the batch, and an image channels first."""
    is_image = len(shape) > 3 and shape[0] == 1 and not is_channels_first(graph, name)
    return channels_first(shape) if is_image else natural(shape)


def _computing(graph: Graph) -> list[Node]:
    """The nodes that compute values. With static shapes, those for sizes are not needed."""
    pending, nodes = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not pending.isdisjoint(node.outputs):
            nodes.append(node)
            pending.update(name for name in node.inputs if graph.tensors[name].is_real)
    return nodes[::-1]


def to_ncnn(graph: Graph, weights: NetWeights) -> tuple[Graph, NetWeights]:
    """A graph with free sizes converts only if its layers come out the same at any size."""
    graph, weights = graph.dialect.quantizer.dequantize(graph, weights)
    outer = partial(_outer_axes, graph)
    if not any(map(graph.free_axes, graph.inputs)):
        return _at_declared_shapes(graph, weights, outer)
    with suppress(LayerError):
        (one, arrays), (other, _) = (
            _at_declared_shapes(_with_free_sizes(graph, size), weights, outer) for size in _PROBES
        )
        layers = [
            [node for node in each.nodes if node.outputs[0] not in each.inputs]
            for each in (one, other)
        ]
        if layers[0] == layers[1]:
            free = replace(one, input_shapes=(None,) * len(one.inputs))
            return map_nodes(
                free, lambda n: n if n.inputs or n.name in arrays else replace(n, op=Input.of())
            ), arrays
    raise Error("has free sizes, which its ncnn layers must fix: use `jaxnn convert --size`")


def _with_free_sizes(graph: Graph, size: int) -> Graph:
    shapes = (
        tuple(size if axis in graph.free_axes(name) else n for axis, n in enumerate(shape or ()))
        for name, shape in zip(graph.inputs, graph.input_shapes)
    )
    return replace(graph, input_shapes=tuple(shapes))


def _at_declared_shapes(
    graph: Graph, weights: NetWeights, outer_axes: Callable[[str, Shape], Axes]
) -> tuple[Graph, NetWeights]:
    shapes = infer_shapes(graph, declared_feeds(graph), graph.outputs)
    builder = LayoutBuilder(
        Graph(graph.source, NCNN, metadata=graph.metadata), shapes, graph.inputs + graph.outputs
    )
    problems: dict[str, None] = {}
    input_shapes = [arranged(shapes[n], outer_axes(n, shapes[n])) for n in graph.inputs]
    for name, shape in zip(graph.inputs, input_shapes):
        builder.stem = name
        (blob,) = builder.layers("Input", [], [builder.public[name]], **sizes(shape))
        builder.hold(name, blob, outer_axes(name, shapes[name]))
    for node in _computing(graph):
        builder.stem = node.name
        try:
            if node.op.kind not in CONVERTERS:
                raise Error("")
            if not all(graph.tensors[name].is_real for name in node.outputs):
                raise Error("on integers")
            if builder.blocks.keys() & set(node.inputs) and node.op.kind not in _ON_BLOCKS:
                raise Error("after SPACE_TO_BATCH_ND")
            CONVERTERS[node.op.kind](Conversion(builder, node, weights.get(node.name, {})))
        except Error as error:
            problems[f"{node.op.kind} {error}".strip()] = None
            for name in node.outputs:  # Go on, in order to list every problem.
                builder.hold(name, name, natural(shapes[name]))
    if builder.blocks.keys() & set(graph.outputs):
        problems["SPACE_TO_BATCH_ND other than before a dilated convolution"] = None
    if problems:
        raise Error(
            f"ncnn has no counterpart of {'; '.join(problems)}. "
            "net.cut(outputs) gives the part before such an operator"
        )
    for name in graph.outputs:  # A file lists its outputs only by their order.
        builder.stem = name
        builder.layers(
            "Noop", [builder.get(name, outer_axes(name, shapes[name]))], [builder.public[name]]
        )
    inputs, outputs = (
        tuple(builder.public[n] for n in side) for side in (graph.inputs, graph.outputs)
    )
    graph, weights = builder.finish(
        inputs=inputs, outputs=outputs, input_shapes=tuple(input_shapes)
    )
    shapes = infer_shapes(graph, declared_feeds(graph), graph.outputs)
    return with_splits(*with_any_base(*in_three_axes(graph, weights, shapes, set()), set()))
