"""Preprocessing that a graph only implies, as an int8 input does by its scale."""

from jaxnn.core import Graph


def with_implied(graph: Graph, source: Graph) -> Graph:
    """The graph, stating what its source implied and it does not. They take the same values."""
    implied = source.dialect.conventions(source)
    if implied == graph.dialect.conventions(graph):
        return graph
    return graph.with_metadata(**implied | dict(graph.metadata))
