"""Removes layers whose output is their input."""

from collections.abc import Callable

from jaxnn.core import Graph, Node, map_nodes


def named_blobs(graph: Graph) -> set[str]:
    """The blobs that callers and the state know by name, which must therefore stay."""
    return {*graph.inputs, *graph.outputs, *(n for v in graph.state for n in (v.first, v.last))}


def bypass(graph: Graph, is_idle: Callable[[Node], bool]) -> Graph:
    """Of such a layer's two names, that of an input or an output of the net stays.

    So does the layer, where both are.
    """
    kept, names, removed = named_blobs(graph), dict[str, str](), set[str]()
    for node in filter(is_idle, graph.nodes):
        source = names.get(node.inputs[0], node.inputs[0])
        if not (needed := kept.intersection(node.outputs)):
            names |= dict.fromkeys(node.outputs, source)
        elif source in kept or len(node.outputs) > 1:
            continue
        else:
            (target,) = needed
            names = {old: target if new == source else new for old, new in names.items()}
            names[source] = target
        removed.add(node.name)
    return map_nodes(graph, lambda n: None if n.name in removed else n.renamed(names, names))
