"""The part of a graph between some blobs."""

from collections.abc import Sequence
from dataclasses import replace

from jaxnn.errors import Error
from jaxnn.execute import infer_shapes
from jaxnn.graph import Graph, Names
from jaxnn.typed import declared_feeds


def before_selection(graph: Graph) -> list[str]:
    """The outputs, with the inputs of a layer such as DetectionOutput in place of its own."""
    selected: set[str] = set()
    names = list(graph.outputs)
    for node in graph.nodes:
        if node.op.selects or not selected.isdisjoint(node.inputs):
            names += node.inputs
            selected.update(node.outputs)
    return [name for name in dict.fromkeys(names) if name not in selected]


def cut(graph: Graph, outputs: Sequence[str], inputs: Sequence[str] | None = None) -> Graph:
    """Without `inputs`, it starts from those of the graph's own that the outputs need."""
    if not outputs:
        raise Error("a cut needs at least one output")
    needed, missing = graph.between(inputs or (), outputs)
    if inputs is not None:
        graph.require(missing, outputs)
    shapes = dict(zip(graph.inputs, graph.input_shapes))
    declared_shapes = shapes
    if graph.tensors and inputs:  # A typed graph declares a shape for each input.
        declared_shapes = {**infer_shapes(graph, declared_feeds(graph), inputs), **shapes}
    fed = dict.fromkeys([*(inputs or ()), *missing])
    kept, names = {node.name for node in needed}, Names(graph.blobs)
    nodes = []
    for node in graph.nodes:
        if not shapes.keys().isdisjoint(node.outputs):  # It only declares inputs.
            if declared := tuple(name for name in node.outputs if name in fed):
                nodes.append(replace(node, outputs=declared))
        elif node.name in kept:
            # A layer that is needed for one output may have another that is now fed.
            own = tuple(names.fresh(name) if name in fed else name for name in node.outputs)
            nodes.append(replace(node, outputs=own))
    return replace(
        graph,
        nodes=tuple(nodes),
        inputs=tuple(fed),
        outputs=tuple(dict.fromkeys(outputs)),
        input_shapes=tuple(map(declared_shapes.get, fed)),
        int8_inputs=graph.int8_blobs.intersection(fed),
    )
