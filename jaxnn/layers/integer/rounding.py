"""Rounding as C does it, with gradients that pass straight through."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn.layers.promotion import standard_promotion


def straight_through(exact: Callable[..., Any], smooth: Callable[..., Any], *xs: Any) -> Any:
    """`exact(*xs)` with the derivative of `smooth`, which is computed only for a derivative."""
    # Sizes and indices must stay known, and a custom derivative must not close over a tracer.
    passed = [isinstance(x, jax.core.Tracer) or _is_real(x) for x in xs]

    def merged(values: tuple[Array, ...]) -> list[Any]:
        pending = iter(values)
        return [next(pending) if is_passed else x for x, is_passed in zip(xs, passed)]

    function = jax.custom_jvp(lambda *values: exact(*merged(values)))

    @function.defjvp
    @standard_promotion()
    def derivative(values: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Any, Any]:
        return function(*values), jax.jvp(lambda *v: smooth(*merged(v)), values, tangents)[1]

    return function(*itertools.compress(xs, passed))


def _is_real(x: Any) -> bool:
    return isinstance(x, Array) and jnp.issubdtype(x.dtype, jnp.floating)


def round_half_away(x: Any) -> Any:
    """C's `round`, on the host."""
    return np.copysign(np.floor(abs(np.asarray(x, np.float64)) + 0.5), x)


def nearest(x: Array) -> Array:
    """The int32 for a float below 2**22 in magnitude, without the checks of a conversion."""
    offset = np.float32(3 * 2**22)  # Near this, consecutive floats are consecutive integers.
    moved = x.astype(np.float32) + offset
    return lax.bitcast_convert_type(moved, jnp.int32) - offset.view(np.int32)


def rounded(x: Array, low: Any, high: Any) -> Array:
    """C's `round`, held between two whole numbers. The gradient passes where nothing is cut off."""
    return straight_through(
        lambda x: jnp.clip(lax.round(x), low, high).astype(x.dtype),
        lambda x: jnp.where((x > low - 0.5) & (x < high + 0.5), x, 0),
        x,
    )


def divided(x: Array, divisor: Any) -> Array:
    """A true division. XLA would multiply by the reciprocal of a constant, and so move ties."""
    return x / lax.optimization_barrier(jnp.broadcast_to(jnp.asarray(divisor, x.dtype), x.shape))
