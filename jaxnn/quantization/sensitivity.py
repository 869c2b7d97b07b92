"""Which layers of an int8 net lose most."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn.core import (
    Builder,
    Feeds,
    Layout,
    Model,
    NetWeights,
    Node,
    Op,
    Weights,
    calling,
    rewrite,
)
from jaxnn.core.execution import execute
from jaxnn.errors import located
from jaxnn.net import Net, unpack
from jaxnn.passes.logits import up_to_logits
from jaxnn.quantization.quantize import check_int8

_PROBES = 4


class LayerLoss(NamedTuple):
    """What rounding in one layer costs, as root mean squares."""

    layer: str
    own_error: float
    """In the layer's output, as a fraction of that output."""
    output_error: float
    """In the net's outputs if only this layer were int8, as a fraction of their deviation."""


@dataclass(frozen=True, kw_only=True)
class _Gate(Op):
    """A float blob, plus a part of the error of its int8 twin. Also the energies of both."""

    needs: ClassVar[Layout | None] = None

    def __call__(self, weights: Weights, exact: Array, rounded: Array) -> tuple[Array, Array]:
        error = lax.stop_gradient(rounded - exact)
        return exact + weights["part"] * error, jnp.stack([(error**2).sum(), (exact**2).sum()])


def layer_losses(net: Net, samples: Iterable[Any], *, seed: int = 0) -> list[LayerLoss]:
    """The int8 layers of a net, the costliest first. Those are the ones to keep in float.

    Gradients carry each layer's error to the logits, or to the inputs of a detection layer. That
    is exact to first order, and takes a few backward passes however many layers there are. The
    reference is the weights that the net holds: the float ones if it is fresh from `quantize`.

    >>> losses = layer_losses(jaxnn.quantize(net, xs, method="minmax"), xs)
    >>> sorted(each.layer for each in losses)
    ['conv1', 'conv2', 'hidden', 'logits']
    """
    check_int8(net.graph)
    int8, weights = unpack(net)
    with located(int8.source):
        (graph, arrays), gates = _with_twins(
            *int8.dialect.quantizer.separate(up_to_logits(int8), weights)
        )
    names = [*graph.outputs, *(energies for _, energies in gates.values())]

    @jax.jit
    def measure(arrays: NetWeights, feeds: Feeds, key: Array) -> tuple[Array, Array]:
        def run(parts: Array) -> tuple[Array, Array]:
            opened = {gate: {"part": part} for (gate, _), part in zip(gates.values(), parts)}
            blobs = execute(graph, {**arrays, **opened}, feeds, names)
            ys, energies = blobs[: len(graph.outputs)], blobs[len(graph.outputs) :]
            ys = [y.astype(jnp.float32) for y in ys]
            spreads = [lax.stop_gradient(y.std() if y.size > 1 else abs(y).sum()) for y in ys]
            scaled = [
                y.ravel() / (s * (y.size * len(ys)) ** 0.5 + 1e-12) for y, s in zip(ys, spreads)
            ]
            return jnp.concatenate(scaled), jnp.stack(energies)

        # For random signs v, the mean of (v . J e)**2 is the squared norm of J e.
        y, pullback, energies = jax.vjp(run, jnp.zeros(len(gates)), has_aux=True)
        (effects,) = lax.map(pullback, jax.random.rademacher(key, (_PROBES, len(y)), y.dtype))
        return (effects**2).mean(0), energies

    results = []
    with located(graph.source):
        for index, feeds in enumerate(calling.each(graph, samples)):
            with calling.explained(graph, feeds, names):
                results.append(measure(arrays, feeds, jax.random.key(seed + index)))
    effects, energies = (np.mean(each, 0) for each in zip(*results))
    own = np.sqrt(energies[:, 0] / np.maximum(energies[:, 1], 1e-30))
    losses = map(LayerLoss, gates, own.tolist(), np.sqrt(effects).tolist())
    return sorted(losses, key=lambda loss: -loss.output_error)


def _with_twins(int8: Model, floats: Model) -> tuple[Model, dict[str, tuple[str, str]]]:
    """The float graph, with each layer's int8 form beside it and a gate after the two.

    Also, for each such layer, the names of its gate and of the gate's energies.
    """
    (graph, weights), gates = int8, {}
    twins = {node.name: node for node in graph.nodes if graph.dialect.quantizer.rounds(node.op)}

    def gated(builder: Builder, node: Node) -> Node:
        twin, fresh = twins.get(node.name), builder.names.fresh
        if not twin or not graph.int8_blobs.isdisjoint(twin.inputs + twin.outputs):
            return node
        exact = node.renamed(outputs={node.outputs[0]: fresh("exact")})
        twin = replace(twin, name=fresh("twin"), inputs=node.inputs, outputs=(fresh("rounded"),))
        builder.append(exact)
        builder.append(twin)
        builder.weights[twin.name] = weights.get(node.name, {})
        gate, energies = gates[node.name] = fresh("gate"), fresh("energies")
        blobs = (exact.outputs[0], twin.outputs[0]), (node.outputs[0], energies)
        return Node(gate, _Gate(num_outputs=2), *blobs)

    twinned, arrays = rewrite(*floats, gated)
    return (twinned, jax.device_put(arrays)), gates
