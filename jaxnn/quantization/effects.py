"""Chooses among ranges for each blob, by what their rounding and clipping do to the net's outputs.

One backward pass from a random direction among the outputs gives the gradient at every blob, and
with it the first-order effect of every range. The net is then run with the best ranges, and with
those of each plain rule, and the best of those is taken.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.core.execution import Value
from jaxnn.core.stepping import Blobs, Stepper

_LEAST_DIRECTIONS, _FAR_BEHIND = 32, 1.5
_ROW = 256
"""A blob is summed in rows of this length, so that the sums for all ranges stay in the cache."""


def _rounded(x: Array, low: Any, high: Any, step: Any) -> Array:
    return jnp.round(jnp.clip(x, low, high) * (1 / step)) * step


_round = jax.jit(_rounded)


def rounded(x: Value, low: Any, high: Any, step: Any) -> Value:
    return replace(x, data=_round(x.data, *map(np.float32, (low, high, step))))


@jax.jit
def _effects(x: Array, gradient: Array, ranges: Array) -> Array:
    """Squared. Errors of rounding are as good as independent, while those of clipping add up."""
    low, high, step = ranges.T[..., None]

    def add(sums: Any, rows: Any) -> Any:
        (x, gradient), clipped = rows, jnp.clip(rows[0], low, high)
        rounding = gradient * (_rounded(x, low, high, step) - clipped)
        return (sums[0] + rounding**2, sums[1] + gradient * (clipped - x)), None

    rows = [jnp.pad(y.ravel(), (0, -y.size % _ROW)).reshape(-1, _ROW) for y in (x, gradient)]
    zeros = jnp.zeros((len(ranges), _ROW), x.dtype)
    rounding, clipping = jax.lax.scan(add, (zeros, zeros), rows)[0]
    return rounding.sum(1) + clipping.sum(1) ** 2


def real_outputs(stepper: Stepper, blobs: Blobs) -> dict[str, np.ndarray]:
    ys = {name: np.asarray(blobs[name].data) for name in stepper.graph.outputs}
    return {name: y for name, y in ys.items() if y.dtype.kind == "f" and y.size}


def spreads(stepper: Stepper, samples: Sequence[Blobs]) -> dict[str, float]:
    """The deviation of each real output, on some of the samples."""
    found = [real_outputs(stepper, stepper.forward(start)) for start in samples[::4]]
    joined = {name: np.concatenate([ys[name].ravel() for ys in found]) for name in found[0]}
    return {name: y.std(dtype=float) or abs(y).max() or 1.0 for name, y in joined.items()}


def direction(
    outputs: Mapping[str, np.ndarray], spreads: Mapping[str, Any], rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Random signs v, so that (v . e)**2 averages to the outputs' means of (e / spread)**2."""
    return {
        name: np.where(rng.integers(2, size=y.shape, dtype=bool), unit, -unit)
        for name, y in outputs.items()
        for unit in [np.float32(1 / (spreads[name] * y.size**0.5))]
    }


def best(
    stepper: Stepper, samples: Sequence[Blobs], options: Mapping[str, np.ndarray], rules: int
) -> dict[str, int]:
    """The row to take of each blob's ranges, the first `rules` of which are the plain rules'.

    A row has the least value, the greatest and the step.
    """
    sizes, rng = spreads(stepper, samples), np.random.default_rng(0)
    if not sizes:
        return dict.fromkeys(options, 0)
    ranges = jax.device_put({name: np.float32(rows) for name, rows in options.items()})
    totals, exact = {name: np.zeros(len(rows)) for name, rows in options.items()}, []
    for start in samples:
        exact.append(real_outputs(stepper, blobs := stepper.forward(start, keep=True)))
        for _ in range(-(-_LEAST_DIRECTIONS // len(samples))):
            found = {
                name: _effects(blobs[name].data, gradient, ranges[name])
                for name, gradient in stepper.backward(blobs, direction(exact[-1], sizes, rng))
                if name in options
            }
            for name, effects in jax.device_get(found).items():
                totals[name] += np.nan_to_num(effects)
    plans = [dict.fromkeys(options, row) for row in range(rules)]
    plans.append({name: int(x.argmin()) for name, x in totals.items()})

    def simulated(rows: Mapping[str, int], name: str, x: Value) -> Value:
        return rounded(x, *options[name][rows[name]]) if name in options else x

    errors = dict.fromkeys(range(len(plans)), 0.0)
    for count, (start, wanted) in enumerate(zip(samples, exact), 1):
        for plan in errors if len(errors) > 1 else ():
            ys = real_outputs(stepper, stepper.forward(start, partial(simulated, plans[plan])))
            error = sum(
                np.mean((y - wanted[name]) ** 2) / sizes[name] ** 2 for name, y in ys.items()
            )
            errors[plan] += np.nan_to_num(error, nan=np.inf)
        if count >= len(samples) / 4:  # A rule that is far behind by now will not catch up.
            most = _FAR_BEHIND * min(errors.values())
            errors = {plan: x for plan, x in errors.items() if x <= most or plan == rules}
    return plans[min(errors, key=errors.__getitem__)]
