"""Nets that end at their logits."""

from dataclasses import replace

from jaxnn.core import Graph, map_nodes
from jaxnn.ops.ncnn.reduction import Softmax
from jaxnn.ops.tflite.activation import SOFTMAX
from jaxnn.passes.cut import before_selection, cut
from jaxnn.passes.dataflow import only_converts, only_moves, value_inputs


def without_softmax(graph: Graph) -> Graph:
    """Removes each softmax after which elements are only moved on their way to an output."""
    pending, logits = set(graph.outputs), {}
    for node in reversed(graph.nodes):
        if not pending.isdisjoint(node.outputs):
            if isinstance(node.op, Softmax | SOFTMAX):
                logits[node.outputs[0]] = node.inputs[0]
            elif only_moves(node.op):
                pending.update(value_inputs(node))
    for node in graph.nodes:  # Nor are the logits quantised as the probabilities were.
        if only_converts(node) and node.inputs[0] in logits:
            logits[node.outputs[0]] = logits[node.inputs[0]]
    rewired = map_nodes(graph, lambda node: node.renamed(logits) if only_moves(node.op) else node)
    outputs = [logits.get(name, name) for name in graph.outputs]
    return cut(graph.dialect.propagate_types(rewired), outputs, graph.inputs)


def smooth_part(graph: Graph) -> Graph:
    """Up to the logits, and to the inputs of a detection layer."""
    part = without_softmax(cut(graph, before_selection(graph), graph.inputs))
    return replace(part, gives_reals=True)
