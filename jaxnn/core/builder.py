"""The one way to build a graph, and to rewrite one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxnn.core.graph import Graph, Model, Names
from jaxnn.core.node import Node
from jaxnn.core.op import Op
from jaxnn.core.weights import NetWeights


class Builder:
    """Collects nodes in the order in which they run, and their weights.

    It starts with the weights of a graph and avoids its names, but has none of its nodes. For a new
    graph, give it an empty one, such as `Graph("name", dialect)`.
    """

    def __init__(self, graph: Graph, weights: NetWeights | None = None) -> None:
        self.graph = graph
        self.weights: dict[str, Any] = dict(weights or {})
        self.names = Names([*graph.blobs, *(node.name for node in graph.nodes)])
        self._nodes: list[Node] = []

    def append(self, node: Node) -> None:
        self._nodes.append(node)

    def add(
        self,
        op: Op,
        *inputs: str,
        name: str | None = None,
        outputs: Sequence[str] | None = None,
        weights: Mapping[str, Any] | None = None,
    ) -> tuple[str, ...]:
        """Adds a new node, under a name that is not yet taken, and gives its output blobs.

        `weights` has the op's arrays in the order of axes that it computes with.
        """
        name = self.names.fresh(name or op.kind)
        if outputs is None:
            outputs = [name, *(self.names.fresh(name) for _ in range(op.num_outputs - 1))]
        if weights:
            self.weights[name] = {w.name: weights[w.name].reshape(w.shape) for w in op.weights()}
        self.append(Node(name, replace(op, num_outputs=len(outputs)), inputs, tuple(outputs)))
        return tuple(outputs)

    def finish(self, **changes: Any) -> Model:
        """The graph with the collected nodes, and with any other fields that change."""
        graph, arrays = replace(self.graph, nodes=tuple(self._nodes), **changes), self.weights
        return graph, {n.name: arrays[n.name] for n in graph.every_node if n.name in arrays}


def rewrite(
    graph: Graph, weights: NetWeights, rule: Callable[[Builder, Node], Node | None], **changes: Any
) -> Model:
    """Puts what `rule` returns in the place of each node, in order. None removes the node.

    Through the builder, the rule can add nodes before it, and read and replace weights.
    """
    builder = Builder(graph, weights)
    for node in graph.nodes:
        if (result := rule(builder, node)) is not None:
            builder.append(result)
    return builder.finish(**changes)


def map_nodes(graph: Graph, function: Callable[[Node], Node | None], **changes: Any) -> Graph:
    """`rewrite` for a rule that needs no weights and adds no node."""
    return rewrite(graph, {}, lambda _, node: function(node), **changes)[0]
