"""Layers apart from their fused activations, for what training puts between the two."""

from collections.abc import Container
from dataclasses import dataclass, replace

from jax import Array

from jaxnn.core import Builder, Graph, Node, Op, Weights, forms, rewrite


@dataclass(frozen=True, kw_only=True)
class _Activate(Op):
    needs = None

    function: forms.Activation

    def __call__(self, weights: Weights, x: Array) -> Array:
        return self.function(x)


def unfused(graph: Graph, layers: Container[str]) -> Graph:
    """A graph to run, and not to save: the new ops are of no format."""

    def apart(builder: Builder, node: Node) -> Node:
        if node.name not in layers or not (form := graph.form(node)).activation:
            return node
        op = graph.dialect.with_form(node.op, replace(form, activation=None))
        name = builder.names.fresh(node.name)
        builder.append(replace(node, op=op, outputs=(name,)))
        return Node(name, _Activate(function=form.activation), (name,), node.outputs)

    return rewrite(graph, {}, apart)[0]
