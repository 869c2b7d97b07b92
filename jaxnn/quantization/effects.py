"""Chooses among ranges for each blob, by what their rounding and clipping do to the net's outputs.

One backward pass from a random direction among the outputs gives the gradient at every blob, and
with it the first-order effect of every range. The net is then run with the best ranges, and with
those of each plain rule, so that the result is never worse than a rule's on these samples.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.core import Builder, Feeds, Graph, Layout, NetWeights, Op, Weights
from jaxnn.core.execution import execute
from jaxnn.layers.integer.int8 import LARGEST
from jaxnn.passes.logits import up_to_logits

_LEAST_DIRECTIONS = 32


def _rounded(x: Array, limits: Array, symmetric: bool) -> tuple[Array, Array]:
    """The values clipped to a range, and then also rounded to its steps."""
    step = jnp.maximum(limits[1] - limits[0], 1e-20) / (2 * LARGEST if symmetric else 255)
    clipped = jnp.clip(x, limits[0], limits[1])
    return clipped, jnp.round(clipped / step) * step


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _watched(symmetric: bool, x: Array, ranges: Array, meter: Array) -> Array:
    """It is `x`. The "gradient" of `meter` is the squared effect of each of the ranges."""
    return x


def _effects(symmetric: bool, saved: tuple[Array, Array], gradient: Array) -> tuple[Any, ...]:
    x, ranges = saved

    def effect(limits: Array) -> Array:
        # Errors of rounding are as good as independent, while those of clipping add up.
        clipped, rounded = _rounded(x, limits, symmetric)
        return ((gradient * (rounded - clipped)) ** 2).sum() + (gradient * (clipped - x)).sum() ** 2

    return gradient, None, jax.lax.map(effect, ranges)


_watched.defvjp(lambda _, x, ranges, meter: (x, (x, ranges)), _effects)


@dataclass(frozen=True, kw_only=True)
class _Probe(Op):
    needs: ClassVar[Layout | None] = None

    symmetric: bool

    def __call__(self, weights: Weights, x: Array) -> Array:
        if "meter" in weights:
            return _watched(self.symmetric, x, weights["ranges"], weights["meter"])
        return jnp.where(weights["on"], _rounded(x, weights["range"], self.symmetric)[1], x)


def _with_probes(graph: Graph, blobs: Sequence[str], probe: _Probe) -> tuple[Graph, dict[str, str]]:
    """Also the name of the probe after each of the blobs that the graph has."""
    builder, probes, wanted = Builder(graph), {}, set(blobs)

    def after(names: Sequence[str]) -> None:
        for name in (name for name in names if name in wanted and name not in probes):
            (probes[name],) = builder.add(probe, name)

    for node in graph.nodes:
        after(node.inputs)
        builder.append(node.renamed(probes))
    after(graph.outputs)
    outputs = (probes.get(name, name) for name in graph.outputs if graph.tensor(name).is_real)
    types = tuple((name, graph.tensors[name]) for name in graph.inputs if name in graph.tensors)
    return builder.finish(outputs=tuple(outputs), input_types=types)[0], probes


def best(
    graph: Graph,
    weights: NetWeights,
    samples: Sequence[Feeds],
    options: Mapping[str, np.ndarray],
    rules: int,
    *,
    symmetric: bool,
) -> dict[str, int]:
    """The row to take of each blob's ranges, the first `rules` of which are the plain rules'."""
    graph, probes = _with_probes(up_to_logits(graph), list(options), _Probe(symmetric=symmetric))
    unmeasured = dict.fromkeys(options, 0)
    if not (graph.outputs and probes):
        return unmeasured
    ranges = {probe: options[name].astype(np.float32) for name, probe in probes.items()}

    def outputs(weights: NetWeights, probed: NetWeights, feeds: Feeds) -> list[Array]:
        return execute(graph, {**weights, **probed}, feeds, graph.outputs)

    simulate = jax.jit(outputs)

    def settings(rows: Mapping[str, int], *, on: bool = True) -> Any:
        return jax.device_put(
            {p: {"range": r[rows[p]], "on": np.float32(on)} for p, r in ranges.items()}
        )

    plans = [dict.fromkeys(ranges, row) for row in range(rules)]
    plain = settings(plans[0], on=False)
    moments = np.mean(
        [
            [(y.mean(), (y**2).mean()) for y in map(np.float64, simulate(weights, plain, x))]
            for x in samples
        ],
        0,
    )
    variances = np.maximum(moments[:, 1] - moments[:, 0] ** 2, 1e-12)

    @jax.jit
    def measure(weights: NetWeights, feeds: Feeds, key: Array) -> dict[str, Array]:
        def projected(meters: Mapping[str, Array]) -> Array:
            ys = outputs(
                weights,
                {p: {"ranges": jnp.asarray(r), "meter": meters[p]} for p, r in ranges.items()},
                feeds,
            )
            y = jnp.concatenate(
                [y.ravel() / (v * y.size) ** 0.5 for y, v in zip(ys, variances.tolist())]
            )
            return y @ jax.random.rademacher(key, y.shape, y.dtype)

        return jax.grad(projected)({p: jnp.zeros(len(r)) for p, r in ranges.items()})

    draws = range(max(len(samples), _LEAST_DIRECTIONS))
    found = [
        jax.device_get(measure(weights, samples[n % len(samples)], jax.random.key(n)))
        for n in draws
    ]
    plans.append({p: int(np.argmin(np.nansum([each[p] for each in found], 0))) for p in ranges})
    errors, rounding = np.zeros(len(plans)), list(map(settings, plans))
    for feeds in samples:
        exact = jax.device_get(simulate(weights, plain, feeds))
        for index, each in enumerate(rounding):
            pairs = zip(jax.device_get(simulate(weights, each, feeds)), exact, variances)
            errors[index] += sum(np.mean((y - wanted) ** 2) / v for y, wanted, v in pairs)
    plan = plans[int(np.nan_to_num(errors, nan=np.inf).argmin())]
    return unmeasured | {name: plan[probe] for name, probe in probes.items()}
