"""Element-wise functions with the values of `jax.numpy`, and gradient 0 where that has none.

Without this, one zero under a square root, as in the magnitude of a silent signal, makes every
gradient NaN.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnn.layers.integer.rounding import straight_through

Function = Callable[..., Array]


def floating(x: Array) -> Array:
    """Integers as float32, in which sums do not wrap around. Floats keep their type."""
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(jnp.float32)


def wide(x: Array) -> Array:
    """At least float32, for coordinates: half precision cannot tell a photo's pixels apart."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def widened(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, computed in float32 where it takes and gives half precision.

    It is for those that broadcast. The gradient of that is a sum over all positions and samples,
    which in half precision stops growing after a few hundred terms.
    """

    def floats_as(dtype: Any, tree: Any) -> Any:
        return jax.tree.map(lambda x: x.astype(dtype) if _is_float(x) else x, tree)

    @wraps(function)
    def run(*arguments: Any) -> Any:
        types = {x.dtype for x in jax.tree.leaves(arguments) if _is_float(x)}
        if len(types) != 1 or (half := types.pop()).itemsize >= 4:
            return function(*arguments)
        return floats_as(half, function(*floats_as(jnp.float32, arguments)))

    return run


def _is_float(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)


@widened
def biased(x: Array, bias: Array | None) -> Array:
    return x if bias is None else x + bias


def _flat_at(singular: Function, function: Function, regular: float = 0.5) -> Function:
    """`function`, taken as constant wherever `singular` holds. `regular` is a harmless argument."""

    def smooth(*xs: Array) -> Array:
        stuck = singular(*xs)
        return jnp.where(stuck, 0, function(*(jnp.where(stuck, regular, x) for x in xs)))

    return partial(straight_through, function, smooth)


sqrt = _flat_at(lambda x: x <= 0, jnp.sqrt)
rsqrt = _flat_at(lambda x: x <= 0, lax.rsqrt)
log = _flat_at(lambda x: x <= 0, jnp.log)
log10 = _flat_at(lambda x: x <= 0, jnp.log10)
log1p = _flat_at(lambda x: x <= -1, jnp.log1p)
reciprocal = _flat_at(lambda x: x == 0, jnp.reciprocal)
asin = _flat_at(lambda x: abs(x) >= 1, jnp.asin)
acos = _flat_at(lambda x: abs(x) >= 1, jnp.acos)
atanh = _flat_at(lambda x: abs(x) >= 1, jnp.atanh)
acosh = _flat_at(lambda x: x <= 1, jnp.acosh, regular=2.0)
divide = _flat_at(lambda _, y: y == 0, jnp.divide)
fmod = _flat_at(lambda _, y: y == 0, jnp.fmod)
atan2 = _flat_at(lambda x, y: (x == 0) & (y == 0), jnp.atan2)
power = _flat_at(lambda x, y: ((x == 0) & (y < 1)) | ((x < 0) & (y != jnp.round(y))), jnp.pow)


def _remainder(x: Array, y: Array) -> Array:
    """IEEE 754's remainder, which lies between -|y| / 2 and |y| / 2.

    >>> _remainder(jnp.array([5.0, 7.0, 4.0]), jnp.array([2.0, 2.0, 2.5])).tolist()
    [1.0, -1.0, -1.0]
    """
    # Reducing by 2y first is exact, and keeps the parity that decides ties.
    reduced = jnp.fmod(x, 2 * y)
    return reduced - y * jnp.round(reduced / y)


remainder = _flat_at(lambda _, y: y == 0, _remainder)
