"""How much to pad, as functions of integers, and padding itself."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn.errors import Error, Limit, quoted
from jaxnn.layers.arithmetic import floating

Padding = Sequence[tuple[int, int]]
"""The number of elements before and after, for each axis."""
PaddingLike = str | int | Sequence[int | tuple[int, int]]
"""As a user gives it: the name of a rule, one number for all ends, or an entry for each axis."""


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


def _full_padding(size: int, window: int, stride: int) -> tuple[int, int]:
    return 0, (window - size) % stride


_RULES: dict[str, Callable[[int, int, int], tuple[int, int]]] = {
    "VALID": lambda *_: (0, 0),
    "SAME": same_padding,
    "SAME_UPPER": same_padding,
    "SAME_LOWER": partial(same_padding, extra_first=True),
    "FULL": _full_padding,
}


def pairs(padding: Any, rank: int) -> tuple[tuple[int, int], ...]:
    """A pair for each axis, from numbers or pairs. Axes that are left out get none."""
    entries: Any = [padding] * rank if isinstance(padding, int | np.integer) else padding
    if isinstance(entries, str) or len(entries) > rank:
        raise Error(f"expects the padding of at most {rank} axes, in numbers, but got {padding!r}")
    given = (tuple(each) if np.ndim(each) else (each, each) for each in entries)
    return (*given, *[(0, 0)] * (rank - len(entries)))


def window_padding(
    padding: PaddingLike, sizes: Sequence[int], span: Sequence[int], stride: Sequence[int]
) -> tuple[tuple[int, int], ...]:
    """The pairs for a window that slides over the leading axes."""
    if not isinstance(padding, str):
        return pairs(padding, len(span))
    if padding.upper() not in _RULES:
        raise Error(f"expects numbers or one of {quoted(_RULES)} as padding, but got {padding!r}")
    return tuple(map(_RULES[padding.upper()], sizes, span, stride))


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
    padding: int | Sequence[int | tuple[int, int]],
    value: float | Array = 0.0,
    mode: Literal["constant", "edge", "reflect"] = "constant",
) -> Array:
    """Pads the leading axes of `x`, and crops them where the padding is negative.

    One number pads both ends of all axes but the channels.
    `value` is a number, or an array that broadcasts against the result.

    >>> pad(jnp.arange(4.0), [(2, -1)], mode="reflect").tolist()
    [2.0, 1.0, 0.0, 1.0, 2.0]
    """
    widths = pairs(pairs(padding, x.ndim - 1) if isinstance(padding, int) else padding, x.ndim)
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
