"""New heads, and the change of size that follows through the layers after them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.core import Builder, Graph, Model, NetWeights, Node, Role, WeightSpec, rewrite, rules
from jaxnn.errors import Error, quoted, suggestion
from jaxnn.passes.dataflow import value_inputs
from jaxnn.passes.head import ncnn, tflite
from jaxnn.passes.head.sizes import Resizing, features
from jaxnn.passes.initialize import random_array

_FEATURE_POWER = 100.0
"""Shipped nets often have large features, and a new head should start with small logits."""


_with_features = rules(lambda op, _: op, ncnn.WITH_FEATURES | tflite.WITH_FEATURES)
_follow = rules(lambda op, *_: (op, ()), ncnn.FOLLOW | tflite.FOLLOW)
"""From the change of each input, and their old numbers of channels where those are known, to the
op for the new sizes and the change of each output."""
_with_shapes = rules(lambda op, *_: op, tflite.WITH_SHAPES)


def heads(graph: Graph) -> list[str]:
    """The last layers with a kernel on the way to each output."""
    pending, found = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not pending.isdisjoint(node.outputs):
            if features(node.op) and not node.constant:
                found.append(node.name)
            else:
                pending.update(value_inputs(node))
    return found[::-1]


def head_sizes(
    graph: Graph, n: int | Sequence[int], layers: Sequence[str] | None
) -> dict[str, int]:
    candidates = heads(graph)
    if layers is None and len(candidates) != 1:
        raise Error(f"has no single head: pass `layers=`, from {quoted(candidates, 40) or 'none'}")
    resizable = [node.name for node in graph.nodes if features(node.op)]
    names = candidates if layers is None else layers
    for name in names:
        if name not in resizable:
            hint = suggestion(name, resizable) or f"; the heads are {quoted(candidates, 40)}"
            raise Error(f"has no layer {name!r} with a kernel{hint}")
    sizes = np.ravel(n).tolist() if np.ndim(n) else np.full(len(names), n).tolist()
    if (
        not names
        or len(sizes) != len(names)
        or not all(isinstance(s, int) and s > 0 for s in sizes)
    ):
        raise Error(f"needs a positive number of outputs for each of {len(names)} layers, not {n}")
    return dict(zip(names, sizes))


def replace_head(graph: Graph, weights: NetWeights, sizes: Mapping[str, int], seed: int) -> Model:
    """Gives layers new outputs, and carries the change of size through the layers after them."""
    rng = np.random.default_rng(seed)
    changes: dict[str, Resizing] = {}
    widths: dict[str, int | None] = {}

    def resize(builder: Builder, node: Node) -> Node:
        op, old = node.op, [widths.get(name) for name in node.inputs]
        widths.update(
            dict.fromkeys(node.outputs, features(op) or (old[0] if len(old) == 1 else None))
        )
        incoming = [changes.get(name, ()) for name in node.inputs]
        try:
            op, outgoing = _follow(op, incoming, old) if any(incoming) else (op, ())
            if size := sizes.get(node.name):
                op, outgoing = _with_features(op, size), [((features(op), size),)]
        except Error as error:
            raise Error(f"{node} {error}") from None
        changes.update(zip(node.outputs, outgoing))
        if size or list(op.weights()) != list(node.op.weights()):
            builder.weights[node.name] = {spec.name: _fresh(spec, rng) for spec in op.weights()}
        return replace(node, op=_with_shapes(op, incoming, outgoing) if any(incoming) else op)

    metadata = tuple(item for item in graph.metadata if item[0] != "labels")
    return rewrite(graph, weights, resize, metadata=metadata)


def _fresh(spec: WeightSpec, rng: np.random.Generator) -> Array:
    is_kernel = spec.fan_in and spec.role is Role.TRAINABLE
    return random_array(spec, rng, _FEATURE_POWER) if is_kernel else jnp.full(spec.shape, spec.mean)
