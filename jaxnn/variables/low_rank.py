"""Runs an adapter beside its layer, so that neither the merged kernel nor its gradient is made."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxnn.core import Builder, Graph, Layout, Model, NetWeights, Node, Op, Weights, forms, rewrite
from jaxnn.layers.linear import row_product
from jaxnn.passes.dataflow import is_channels_last_linear
from jaxnn.passes.unfuse import unfused
from jaxnn.variables import batch_norm, lora
from jaxnn.variables.kinds import value_of

_DENSE, _CONVOLUTION = 8, 40
"""It pays for a kernel of so many times its adapter's size. A thin convolution is slow on a CPU."""


@dataclass(frozen=True, kw_only=True)
class _Sum(Op):
    """From a layer's result and its adapter's first half, to `Wx + B(Ax)`."""

    needs: Layout | None = None  # type: ignore[misc]

    def __call__(self, weights: Weights, y: Array, low: Array) -> Array:
        return y + row_product(low, weights["b"])


def _can_run_apart(form: forms.Form) -> bool:
    """Whether each output channel is the last axis of the kernel, and reads the whole input."""
    return (
        isinstance(form, forms.Linear) and form.plain and form.groups == 1 and not form.transposed
    )


def _pays(kernel: Array, a: Array, b: Array) -> bool:
    return kernel.size >= (a.size + b.size) * (_DENSE if kernel.ndim == 2 else _CONVOLUTION)


def layers_of(graph: Graph, variables: Mapping[str, Mapping[str, Any]]) -> frozenset[str]:
    """A kernel that is rounded, shared or scaled by a BatchNorm needs its adapter merged."""

    def is_apart(node: Node) -> bool:
        own = variables.get(node.name, {})
        return (
            lora.adapted_kernels(own) == ["weight"]
            and _pays(value_of(own["weight"]), *lora.factors("weight", own))
            and len(node.inputs) == 1
            and is_channels_last_linear(graph, node)
            and _can_run_apart(graph.form(node))
            and not (graph.dialect.quantizer.rounds(node.op) or batch_norm.is_put_back(own))
        )

    shared = {layer for tie in graph.ties for layer, _ in (tie.owner, *tie.borrowers)}
    return frozenset(node.name for node in graph.nodes if is_apart(node)) - shared


def with_adapters(
    graph: Graph,
    weights: NetWeights,
    variables: Mapping[str, Mapping[str, Any]],
    layers: frozenset[str],
) -> Model:
    """`weights` lack the adapters of `layers`, which become layers of their own."""

    def split(builder: Builder, node: Node) -> Node:
        if node.name not in layers:
            return node
        own = weights[node.name]
        a, b = lora.factors("weight", variables[node.name])
        y, low, last = (builder.names.fresh(node.name) for _ in range(3))
        builder.weights[low] = {"weight": a.reshape(*own["weight"].shape[:-1], len(b))}
        if "bias" in own:
            builder.weights[low]["bias"] = jnp.zeros(len(b), a.dtype)
        builder.weights[last] = {"b": b}
        builder.append(replace(node, outputs=(y,)))
        builder.append(replace(node, name=low, outputs=(low,)))
        return Node(last, _Sum(needs=node.op.needs), (y, low), node.outputs)

    return rewrite(unfused(graph, layers), weights, split) if layers else (graph, weights)
