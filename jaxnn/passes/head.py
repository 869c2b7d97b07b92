"""New heads, and nets that end at their logits."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jaxnn.errors import Error, quoted, suggestion
from jaxnn.graph import Graph, Node
from jaxnn.op import NetWeights, Resizing, Role
from jaxnn.passes.cut import cut
from jaxnn.passes.encoding import consistent
from jaxnn.passes.initialize import random_array

_FEATURE_POWER = 100.0
"""Shipped nets often have large features, and a new head should start with small logits."""


def heads(graph: Graph) -> list[str]:
    """The last layers with a kernel on the way to each output."""
    pending, found = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not pending.isdisjoint(node.outputs):
            if node.op.features and not node.constant:
                found.append(node.name)
            else:
                pending.update(node.op.data_inputs(node.inputs))
    return found[::-1]


def head_sizes(
    graph: Graph, n: int | Sequence[int], layers: Sequence[str] | None
) -> dict[str, int]:
    candidates = heads(graph)
    if layers is None and len(candidates) != 1:
        raise Error(f"has no single head: pass `layers=`, from {quoted(candidates, 40) or 'none'}")
    resizable = [node.name for node in graph.nodes if node.op.features]
    names = candidates if layers is None else layers
    for name in names:
        if name not in resizable:
            hint = suggestion(name, resizable) or f"; the heads are {quoted(candidates, 40)}"
            raise Error(f"has no layer {name!r} with a kernel{hint}")
    sizes = np.ravel(n).tolist() * (1 if np.ndim(n) else len(names))
    if (
        not names
        or len(sizes) != len(names)
        or not all(isinstance(s, int) and s > 0 for s in sizes)
    ):
        raise Error(f"needs a positive number of outputs for each of {len(names)} layers, not {n}")
    return dict(zip(names, sizes))


def replace_head(
    graph: Graph, weights: NetWeights, sizes: Mapping[str, int], seed: int
) -> tuple[Graph, NetWeights]:
    """Gives layers new outputs, and carries the change of size through the layers after them."""
    rng, result = np.random.default_rng(seed), dict(weights)
    changes: dict[str, Resizing] = {}
    widths: dict[str, int | None] = {}
    nodes = []
    for node in graph.nodes:
        op, old = node.op, [widths.get(name) for name in node.inputs]
        widths |= dict.fromkeys(node.outputs, op.features or (old[0] if len(old) == 1 else None))
        incoming = [changes.get(name, ()) for name in node.inputs]
        outgoing: Sequence[Resizing] = ()
        try:
            if any(incoming):
                op, outgoing = op.following(incoming, old)
            if node.name in sizes:
                op, outgoing = (
                    op.with_features(sizes[node.name]),
                    [((op.features, sizes[node.name]),)],
                )
        except Error as error:
            raise Error(f"{node} {error}") from None
        changes |= zip(node.outputs, outgoing)
        if node.name in sizes or list(op.weights()) != list(node.op.weights()):
            result[node.name] = {
                spec.name: random_array(spec, rng, _FEATURE_POWER)
                if spec.fan_in and spec.role is Role.TRAINABLE
                else jnp.full(spec.shape, spec.mean)
                for spec in op.weights()
            }
        nodes.append(replace(node, op=op))
    metadata = tuple(item for item in graph.metadata if item[0] != "labels")
    return replace(graph, nodes=tuple(nodes), metadata=metadata), result


def without_softmax(graph: Graph) -> Graph:
    """Removes each softmax after which cells are only moved on their way to an output."""
    pending, logits = set(graph.outputs), {}
    for node in reversed(graph.nodes):
        if not pending.isdisjoint(node.outputs):
            if node.op.is_softmax:
                logits[node.outputs[0]] = node.inputs[0]
            elif node.op.only_moves:
                pending.update(node.op.data_inputs(node.inputs))

    for node in graph.nodes:  # Nor are the logits converted to the probabilities' encoding.
        if node.op.only_converts and node.inputs and node.inputs[0] in logits:
            logits[node.outputs[0]] = logits[node.inputs[0]]

    def bypassing(node: Node) -> Node:
        if not node.op.only_moves:
            return node
        return replace(node, inputs=tuple(logits.get(name, name) for name in node.inputs))

    rewired = consistent(replace(graph, nodes=tuple(map(bypassing, graph.nodes))))
    return cut(rewired, [logits.get(name, name) for name in graph.outputs], graph.inputs)
