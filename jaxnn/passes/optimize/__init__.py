"""The same results from fewer layers."""

from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from jaxnn.core import Builder, Graph, Model, NetWeights, Node, Shape, map_nodes, rewrite
from jaxnn.passes.bypass import bypass, named_blobs
from jaxnn.passes.fold import fold, ranks_of
from jaxnn.passes.optimize.context import Context


def simplified(
    graph: Graph, weights: NetWeights, shapes: Mapping[str, Shape], kept: Container[str] = ()
) -> Model:
    """One entry point. `shapes` has those of its blobs that the file fixes. `kept` layers stay."""
    original, start, quantizer = graph, weights, graph.dialect.quantizer

    def may_change(node: Node) -> bool:
        """Integers round, so that the same arithmetic in another order gives other results."""
        is_exact = not quantizer.rounds(node.op) or _moves_integers(node, original)
        in_floats = original.int8_blobs.isdisjoint((*node.inputs, *node.outputs))
        return is_exact and in_floats and not node.op.unsupported and node.name not in kept

    ranks, before = _ranks(graph, shapes), None
    while graph.nodes != before:
        before, known = graph.nodes, Context(Builder(graph, weights), shapes, ranks, {})
        graph = bypass(graph, partial(_can_go, known, may_change))
        graph, weights = _rewritten(graph, weights, known, may_change)
        graph, weights = fold(_without_dead(graph), weights, ranks, may_change)

    def stored_exactly(node: Node) -> Node:
        old, new = start.get(node.name, {}), weights.get(node.name, {})
        changed = {n for n, x in new.items() if n not in old or not np.array_equal(x, old[n])}
        return graph.dialect.peepholes.in_float32(node, changed) if changed else node

    graph = graph.dialect.propagate_types(map_nodes(graph, stored_exactly), original.tensors)
    return graph.dialect.completed(_outputs_in_order(graph), weights)


def _outputs_in_order(graph: Graph) -> Graph:
    """A file may list its outputs in the order of their layers, which fusing can change."""
    places = {name: index for index, name in enumerate(graph.outputs)}

    def place(node: Node) -> int:
        is_last = not any(graph.consumers[name] for name in node.outputs)
        return max((places.get(name, -1) for name in node.outputs if is_last), default=-1)

    found = [index for index in map(place, graph.nodes) if index >= 0]
    return (
        graph
        if found == sorted(found)
        else replace(graph, nodes=tuple(sorted(graph.nodes, key=place)))
    )


def _moves_integers(node: Node, graph: Graph) -> bool:
    blobs = [graph.tensor(name) for name in (*node.inputs, *node.outputs)]
    is_alike = all(t.encodes_like(blobs[0]) for t in blobs) and not any(node.op.weights())
    return graph.form(node).moves and is_alike


def _can_go(known: Context, may_change: Callable[[Node], bool], node: Node) -> bool:
    return may_change(node) and known.builder.graph.dialect.peepholes.is_idle(node.op, node, known)


def _ranks(graph: Graph, shapes: Mapping[str, Shape]) -> dict[str, int]:
    ranks, rank = ranks_of(shapes), graph.dialect.peepholes.rank
    for node in graph.nodes:
        if node.outputs and (found := rank(node.op, *map(ranks.get, node.inputs))):
            for name in node.outputs:
                ranks.setdefault(name, found)
    return ranks


def _rewritten(
    graph: Graph, weights: NetWeights, known: Context, may_change: Callable[[Node], bool]
) -> Model:
    producers: dict[str, Node] = {}

    def rule(builder: Builder, node: Node) -> Node:
        if may_change(node):
            context = replace(known, builder=builder, producers=producers)
            for simpler in graph.dialect.peepholes.simpler:
                node = simpler(node.op, node, context) or node
            producers.update(dict.fromkeys(node.outputs, node))
        return node

    return rewrite(graph, weights, rule)


def _without_dead(graph: Graph) -> Graph:
    """What jaxnn cannot run may have effects that it does not see."""
    effects = [name for n in graph.nodes if n.op.unsupported for name in (*n.inputs, *n.outputs)]
    needed = {node.name for node in graph.between((), [*named_blobs(graph), *effects])[0]}
    return map_nodes(graph, lambda n: n if n.name in needed or n.op.unsupported else None)
