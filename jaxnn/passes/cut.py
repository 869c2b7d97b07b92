"""The part of a graph between some blobs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxnn.core import Graph, Names, Node, Variable, forms, map_nodes
from jaxnn.errors import Error, quoted


def before_selection(graph: Graph) -> list[str]:
    """The outputs, with the inputs of a layer such as DetectionOutput in place of its own."""
    selected: set[str] = set()
    names = list(graph.outputs)
    for node in graph.nodes:
        if isinstance(graph.form(node), forms.Select) or not selected.isdisjoint(node.inputs):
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
    state = _state(graph, needed, [*(inputs or ()), *missing])
    needed, _ = graph.between(inputs or (), [*outputs, *(v.last for v in state)])
    shapes = dict(zip(graph.inputs, graph.input_shapes))
    given = dict.fromkeys([*(inputs or ()), *missing])
    kept, names = {node.name for node in needed}, Names(graph.blobs)

    def part_of(node: Node) -> Node | None:
        if not shapes.keys().isdisjoint(node.outputs):  # It only declares inputs.
            declared = tuple(name for name in node.outputs if name in given)
            return replace(node, outputs=declared) if declared else None
        # A layer that is needed for one output may have another that is now an input.
        unused = {name: names.fresh(name) for name in node.outputs if name in given}
        return node.renamed(outputs=unused) if node.name in kept or not node.outputs else None

    ends: Any = {"inputs": tuple(given), "outputs": tuple(dict.fromkeys(outputs)), "state": state}
    part = map_nodes(graph, part_of, **ends, input_shapes=tuple(map(shapes.get, given)))
    return graph.dialect.complete_cut(graph, part)


def _state(graph: Graph, nodes: Sequence[Node], given: Sequence[str]) -> tuple[Variable, ...]:
    """The variables that some nodes read, and those that go into their next values."""
    kept: list[Variable] = []
    while graph.state:
        touched = {name for node in nodes for name in node.inputs}
        if not (more := [v for v in graph.state if v.first in touched and v not in kept]):
            break
        kept += more
        nodes, missing = graph.between(given, [v.last for v in more])
        if missing:
            raise Error(
                f"updating {quoted(v.name for v in more)} also needs the input {quoted(missing)}"
            )
    return tuple(v for v in graph.state if v in kept)
