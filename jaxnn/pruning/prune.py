"""`jaxnn.prune`."""

import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn.core import Feeds, Graph, Model, NetWeights, calling, signatures
from jaxnn.errors import Error, located, quoted, require, warn
from jaxnn.inspection.summary.tracing import trace
from jaxnn.net import Net, derive, unpack
from jaxnn.passes import channels
from jaxnn.pruning import ranking, reconstruction
from jaxnn.pruning.budget import Budget, Measure
from jaxnn.pruning.optimize import optimize

MOST_SAMPLES = 128
_ROUNDS = 4
"""Channels are ranked anew so many times, since what one is worth depends on which are left."""


def prune(net: Net, samples: Iterable[Any], *, flops: float = 0.5) -> Net:
    """A new float net with whole channels removed. Its inputs and outputs keep their shapes.

    The net is first optimised. The channels that matter least to its outputs go, in the multiples
    that the runtimes pack, and those that stay make up for them as far as least squares can.
    `distill` or `tasks.finetune(teacher=...)` wins back more of the accuracy.

    Args:
        samples: Inputs like those in use, of which the first 128 are read. Each is an array, a
            tuple or a dict. FLOPs are counted at the size of the first.
        flops: The share of the FLOPs to keep at most, above 0 and up to 1.

    Raises:
        Error: The share cannot be reached. The message has the smallest that can.

    >>> small = jaxnn.prune(net, xs, flops=0.5)
    >>> small.summary().flops <= 0.5 * net.summary().flops
    True
    """
    if not isinstance(net, Net):
        raise Error(f"can only prune a jaxnn.Net, not {type(net).__name__}")
    with located((graph := net.graph).source):
        check_share(flops)
        feeds = list(itertools.islice(calling.each(graph, samples), MOST_SAMPLES))
        for index, each in enumerate(feeds):
            is_finite = all(np.isfinite(x).all() for x in jax.tree.leaves(each))
            require(is_finite, f"sample {index} has NaN or an infinity")
        reals = [{n: graph.tensor(n).dequantize(x) for n, x in each.items()} for each in feeds]
    net = prepared(net)
    with located(graph.source):
        return derive(net, *_pruned(*unpack(net), reals, flops), samples=reals)


def check_share(flops: Any) -> None:
    if not isinstance(flops, numbers.Real) or not 0 < float(flops) <= 1:
        raise Error(f"the share of the FLOPs to keep must be above 0 and at most 1, not {flops!r}")


def prepared(net: Net) -> Net:
    """The optimised float net that is pruned."""
    with located((graph := net.graph).source):
        require(
            not graph.siblings,
            f"has the other entry points {quoted(signatures.other_names(graph))}, which would "
            "keep the old weights: prune net.cut(net.outputs), which has only this one",
        )
    if graph.is_rounded:
        warn(f"{graph.source}: is quantised, so it is pruned in floats: quantize can follow")
        net = net.dequantized()
    return optimize(net)


def _pruned(graph: Graph, weights: NetWeights, samples: Sequence[Feeds], share: float) -> Model:
    pruner = Pruner(graph, weights, samples)
    if share == 1:
        return graph, weights
    _check_reachable(share, pruner.budget.least(), pruner.found)
    return pruner.to({"flops": share})


class Pruner:
    """Prunes one float model to any shares. What they have in common is computed once."""

    def __init__(self, graph: Graph, weights: NetWeights, samples: Sequence[Any]) -> None:
        self._graph, self._weights, self._samples = graph, weights, samples
        shapes = [np.shape(samples[0][n]) if n in samples[0] else None for n in graph.inputs]
        self._known = known = trace(graph, shapes)
        for node in graph.nodes:
            require(node.name not in known.problems, f"{node} {known.problems.get(node.name)}")
        self.found = found = channels.dependencies(graph, known.shapes)
        self._sums = {
            layer: flow.summed
            for layer, flow in found.flows.items()
            if flow.summed and found.groups[flow.summed.ids].any()
        }

    @cached_property
    def budget(self) -> Budget:
        require(any(self._known.flops.values()), "has no convolution or matrix product to prune")
        return Budget(self._graph, self.found, self._known.flops, self._known.shapes)

    @cached_property
    def _moments(self) -> dict[str, reconstruction.Moments]:
        return reconstruction.measure(self._graph, self._weights, self._sums, self._samples)

    @cached_property
    def _worth(self) -> Callable[[NetWeights, int], np.ndarray]:
        return ranking.ranker(self._graph, self.found, self._sums, self._moments, self._samples)

    def to(self, shares: Mapping[Measure, float]) -> Model:
        """With at most those shares left, or else with as little as can be."""
        found, weights = self.found, self._weights
        kept, masked = np.ones(found.count, bool), dict(weights)
        for step in range(_ROUNDS):
            worth = self._worth(masked, step)
            for measure, share in shares.items():
                now = share ** ((step + 1) / _ROUNDS)
                kept = self.budget.choose(kept, worth, now, measure, packed="flops" in shares)
            for layer, summed in self._sums.items():
                if not (stays := kept[found.groups[summed.ids]]).all():
                    masked[layer] = reconstruction.compensated(
                        weights[layer], summed, self._moments[layer], stays
                    )
        return _as_stored(*channels.without(self._graph, masked, found, kept))

    def smallest(self) -> Model:
        """Without any ranking, and so of no use but for its size."""
        every = np.ones(self.found.count, bool)
        kept = self.budget.choose(every, np.ones(len(every)), 0, "flops", packed=True)
        return _as_stored(*channels.without(self._graph, self._weights, self.found, kept))


def _check_reachable(
    share: float, least: Mapping[str, float], found: channels.Dependencies
) -> None:
    if (total := sum(least.values())) <= share + 1e-9:
        return
    largest = sorted(least, key=lambda layer: -least[layer])[:4]
    listed = ", ".join(f"{layer!r} ({least[layer]:.1%})" for layer in largest)
    kinds = {node.op.kind: node.name for node in reversed(found.opaque)}
    held = [f"{layer} ({kind})" for kind, layer in kinds.items()]
    raise Error(
        f"cannot be pruned to {share:g} of its FLOPs: the smallest share is "
        f"{min(math.ceil(total * 1000) / 1000, 1):g}. Most of that is in {listed}. A layer keeps "
        "a vector of 4 or 8 channels, and all that are the net's inputs or outputs"
        + (f", or that pass through {quoted(held)}" if held else "")
    )


def _as_stored(graph: Graph, weights: NetWeights) -> Model:
    """Rounds what a file has in half precision, so that saving changes no result."""
    types: Mapping[Any, Any] = {"fp16": np.float16, "bf16": jnp.bfloat16}
    rounded: dict[str, Any] = {}
    for node in graph.nodes:
        for spec in node.op.weights():
            x = np.asarray(weights[node.name][spec.name])
            stored = x.astype(types.get(graph.dialect.storage_name(node, spec), x.dtype))
            rounded.setdefault(node.name, {})[spec.name] = stored.astype(x.dtype)
    return graph, rounded
