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

_FAR_BEHIND = 1.5
_BLOCK = 128, 256
"""Blobs of all shapes are measured in parts of this one, so that it is compiled once."""


def _rounded(x: Array, low: Any, high: Any, step: Any) -> Array:
    return jnp.round(jnp.clip(x, low, high) * (1 / step)) * step


_round = jax.jit(_rounded)


def rounded(x: Value, low: Any, high: Any, step: Any) -> Value:
    return replace(x, data=_round(x.data, *map(np.float32, (low, high, step))))


@jax.jit
def _sums(x: Array, gradient: Array, ranges: Array) -> Array:
    low, high, step = ranges.T[..., None]

    def add(sums: Any, rows: Any) -> Any:
        (x, gradient), clipped = rows, jnp.clip(rows[0], low, high)
        rounding = gradient * (_rounded(x, low, high, step) - clipped)
        return (sums[0] + rounding**2, sums[1] + gradient * (clipped - x)), None

    zeros = jnp.zeros((len(ranges), x.shape[1]), x.dtype)
    return jnp.stack(jax.lax.scan(add, (zeros, zeros), (x, gradient))[0]).sum(-1)


def _effects(x: Array, gradient: Array, ranges: np.ndarray) -> np.ndarray:
    """Squared. Errors of rounding are as good as independent, while those of clipping add up."""

    def blocks(x: Any) -> list[np.ndarray]:
        whole, rest = np.split(np.asarray(x, np.float32).ravel(), [x.size - x.size % size])
        return [*whole.reshape(-1, *_BLOCK), np.pad(rest, (0, size - len(rest))).reshape(_BLOCK)]

    size, on_device = _BLOCK[0] * _BLOCK[1], jax.device_put(np.float32(ranges))
    rounding, clipping = np.sum(
        [*map(partial(_sums, ranges=on_device), blocks(x), blocks(gradient))], 0
    )
    return rounding + clipping**2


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
        name: np.where(rng.integers(2, size=y.shape, dtype=bool), *np.float32([1, -1]))
        / np.float32(spreads[name] * y.size**0.5)
        for name, y in outputs.items()
    }


def best(
    stepper: Stepper,
    samples: Sequence[Blobs],
    options: Mapping[str, np.ndarray],
    rules: int,
    directions: int,
) -> dict[str, int]:
    """The row to take of each blob's ranges, the first `rules` of which are the plain rules'.

    A row has the least value, the greatest and the step.
    """
    sizes, rng = spreads(stepper, samples), np.random.default_rng(0)
    if not sizes:
        return dict.fromkeys(options, 0)
    totals, exact = {name: np.zeros(len(r)) for name, r in options.items()}, []
    for start in samples:
        exact.append(real_outputs(stepper, blobs := stepper.forward(start, keep=True)))
        for _ in range(-(-directions // len(samples))):
            for name, gradient in stepper.backward(blobs, direction(exact[-1], sizes, rng)):
                if name in options:
                    effects = _effects(blobs[name].data, gradient, options[name])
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
