"""What a model consists of, found from its graph alone."""

from collections.abc import Sequence
from dataclasses import replace

from jaxnn.core import Graph, Node, Role, signatures
from jaxnn.inspection import tables
from jaxnn.inspection.summary import tracing
from jaxnn.inspection.summary.report import LayerSummary, Summary, WeightSummary, overview
from jaxnn.passes.memory import memory


def summarize(graph: Graph, shapes: Sequence[Sequence[int] | None]) -> Summary:
    """The summary at the given input shapes, or at those that the file declares."""
    trace = tracing.trace(graph, shapes)
    layers = (
        replace(
            _layer(graph, node),
            input_shapes=tuple(map(trace.shapes.get, node.inputs)),
            output_shapes=tuple(map(trace.shapes.get, node.outputs)),
            flops=trace.flops.get(node.name),
            problem=trace.problems.get(node.name),
        )
        for node in graph.nodes
    )
    return replace(_summary(graph, tuple(layers), trace.shapes), memory=memory(graph, trace.shapes))


def overview_html(graph: Graph) -> str:
    """A few lines for a notebook, without the layers' shapes, which take time to find."""
    pairs = zip(graph.inputs, graph.input_shapes)
    declared = {name: shape for name, shape in pairs if not graph.free_axes(name)}
    return tables.as_html(
        overview(_summary(graph, tuple(_layer(graph, node) for node in graph.nodes), declared))
    )


def _summary(graph: Graph, layers: tuple[LayerSummary, ...], shapes: tracing.Shapes) -> Summary:
    inputs = {name: shapes.get(name) for name in graph.inputs}
    outputs = dict(zip(graph.output_names, map(shapes.get, graph.outputs)))
    variables = tuple(v.name for v in graph.dialect.with_state(graph).state)
    return Summary(
        graph.source, inputs, outputs, graph.labels, layers, signatures.names(graph), variables
    )


def _layer(graph: Graph, node: Node) -> LayerSummary:
    weights = tuple(
        WeightSummary(
            spec.name,
            spec.shape,
            graph.dialect.storage_name(node, spec),
            trainable=spec.role is Role.TRAINABLE and not node.constant,
        )
        for spec in node.op.weights()
    )
    unknown = (None,) * len(node.inputs), (None,) * len(node.outputs)
    return LayerSummary(node.name, node.op.kind, node.inputs, node.outputs, *unknown, weights)
