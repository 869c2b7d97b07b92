"""How much to pad, as functions of integers, and padding itself."""

from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax

from jaxnn.errors import Error, Limit
from jaxnn.layers.arithmetic import floating

Padding = Sequence[tuple[int, int]]
"""The number of elements before and after, for each axis."""


def halves(total: int, *, extra_first: bool = False) -> tuple[int, int]:
    """Splits a number of elements between the two ends of an axis."""
    less, more = total // 2, total - total // 2
    return (more, less) if extra_first else (less, more)


def same_padding(
    size: int, window: int, stride: int, *, extra_first: bool = False
) -> tuple[int, int]:
    """The padding of an axis that makes a window fit ceil(size / stride) times.

    >>> same_padding(224, window=3, stride=2)
    (0, 1)
    """
    last_start = (size - 1) // stride * stride
    return halves(max(last_start + window - size, 0), extra_first=extra_first)


def check_reflections(x: Array, padding: Padding) -> None:
    """`jnp.pad` traces a step for each time that it reflects an axis."""
    for size, widths in zip(x.shape, padding):
        Limit.REFLECTIONS.check(max(widths) // max(size, 1))


def _holds(dtype: Any, value: float | Array) -> bool:
    if isinstance(value, int | float):
        return value % 1 == 0 and jnp.iinfo(dtype).min <= value <= jnp.iinfo(dtype).max
    return jnp.can_cast(jnp.result_type(value), dtype)


def pad(
    x: Array,
    padding: Padding,
    value: float | Array = 0.0,
    mode: Literal["constant", "edge", "reflect"] = "constant",
) -> Array:
    """Pads the leading axes of `x`, and crops them where the padding is negative.

    `value` is a number, or an array that broadcasts against the result.

    >>> pad(jnp.arange(4.0), [(2, -1)], mode="reflect").tolist()
    [2.0, 1.0, 0.0, 1.0, 2.0]
    """
    if len(padding) > x.ndim:
        raise Error(f"cannot pad {len(padding)} axes of {x.shape}")
    widths = [*padding, *[(0, 0)] * (x.ndim - len(padding))]
    if not any(before or after for before, after in widths):
        return x
    if any(size + before + after < 1 for size, (before, after) in zip(x.shape, widths)):
        raise Error("crops away a whole axis")
    if mode == "reflect":
        check_reflections(x, widths)
    if mode != "constant":
        x = jnp.pad(x, [(max(before, 0), max(after, 0)) for before, after in widths], mode)
        return pad(x, [(min(before, 0), min(after, 0)) for before, after in widths])
    if jnp.issubdtype(x.dtype, jnp.integer) and not _holds(x.dtype, value):
        x = floating(x)
    if jnp.ndim(value) > 0:
        return jnp.where(pad(jnp.ones(x.shape, bool), widths), pad(x, widths), value)
    return lax.pad(x, jnp.asarray(value, x.dtype), [(*width, 0) for width in widths])
