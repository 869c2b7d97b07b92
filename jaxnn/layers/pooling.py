"""Pooling of `(*spatial, channels)` arrays."""

from collections.abc import Callable
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn.errors import Error
from jaxnn.layers import cpu
from jaxnn.layers.arithmetic import floating
from jaxnn.layers.padding import Padding, PaddingLike, pad, window_padding
from jaxnn.layers.shapes import Shape, expect
from jaxnn.layers.windows import Sizes, leading, per_axis, positions


def _sliding(
    x: Array, window: int | Sizes, stride: int | Sizes, padding: PaddingLike
) -> tuple[Shape, Shape, Padding]:
    expect("x", x, "...", "w", "channels")
    window, stride = per_axis(window, x.ndim - 1), per_axis(stride, x.ndim - 1)
    widths = window_padding(padding, x.shape, window, stride)
    positions([n + sum(pair) for n, pair in zip(x.shape, widths)], window, stride)  # Or refuses.
    return window, stride, widths


def max_pool(
    x: Array, window: int | Sizes, stride: int | Sizes, padding: PaddingLike = ()
) -> Array:
    """The maximum of each window of `(*spatial, channels)`.

    `padding` is as for `convolution`, or ncnn's "FULL", which adds a last, partial window.
    A window that lies wholly in the padding gives the lowest float.

    >>> max_pool(jnp.arange(5.0)[:, None], 2, 2, "FULL")[:, 0].tolist()
    [1.0, 3.0, 4.0]
    """
    window, stride, widths = _sliding(x := floating(x), window, stride, padding)
    padded = pad(x, widths, float(jnp.finfo(x.dtype).min))
    return cpu.reduce_windows(padded, lax.max, window, stride)


def sum_pool(
    x: Array, window: int | Sizes, stride: int | Sizes, padding: PaddingLike = ()
) -> Array:
    """The sum of each window."""
    window, stride, widths = _sliding(x, window, stride, padding)
    return cpu.reduce_windows(pad(x, widths), lax.add, window, stride)


def quantized_average_pool(
    x: Array,
    window: int | Sizes,
    stride: int | Sizes,
    padding: PaddingLike = (),
    *,
    low: int | None = None,
    high: int | None = None,
) -> Array:
    """TFLite's mean of the stored integers `(*spatial, channels)`, with ties going away from zero.

    The result has the type, the scale and the zero point of `x`. Padding is not counted.
    `low` and `high` are the integers to which a fused activation clamps it.

    >>> quantized_average_pool(jnp.int8([[1], [2], [-8], [-9]]), 2, 2, low=-5)[:, 0].tolist()
    [2, -5]
    """
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise Error(f"expects integers, but got {x.dtype}: average_pool takes floats")
    total = sum_pool(x.astype(jnp.int32), window, stride, padding)
    count = sum_pool(jnp.ones((*x.shape[:-1], 1), jnp.int32), window, stride, padding)
    mean = lax.div(total + jnp.sign(total) * (count // 2), jnp.broadcast_to(count, total.shape))
    return jnp.clip(mean, low, high).astype(x.dtype)


def average_pool(
    x: Array, window: int | Sizes, stride: int | Sizes, padding: PaddingLike = ()
) -> Array:
    """The mean of each window of `(*spatial, channels)`. To count the padding, pad `x` first.

    `padding` is as for `max_pool`.

    >>> average_pool(jnp.array([[2.0], [4.0]]), 2, 1, [(1, 0)])[:, 0].tolist()
    [2.0, 3.0]
    """
    window, stride, padding = _sliding(x := floating(x), window, stride, padding)
    total = sum_pool(x, window, stride, padding)
    counts = []
    for axis, (before, _) in enumerate(padding):
        start = np.arange(total.shape[axis]) * stride[axis] - before
        counts.append(np.diff(np.clip([start, start + window[axis]], 0, x.shape[axis]), axis=0)[0])
    return total / reduce(jnp.multiply, np.ix_(*counts))[..., None].astype(x.dtype)


def adaptive_pool(x: Array, size: int | Sizes, reduction: Callable[..., Array] = jnp.mean) -> Array:
    """Pools `(*spatial, channels)` to `(*size, channels)`, by `jnp.mean` or `jnp.max`, as PyTorch.

    >>> adaptive_pool(jnp.ones((7, 9, 4)), 2).shape
    (2, 2, 4)
    """
    x = floating(x)
    for axis, elements in enumerate(leading(size, x)):
        length, index = x.shape[axis], np.arange(elements)[:, None]
        start, stop = index * length // elements, -(-(index + 1) * length // elements)
        # The windows differ in length: gather the longest, and mask what lies beyond each.
        source = start + np.arange((stop - start).max())
        windows = jnp.moveaxis(x, axis, -1)[..., source.clip(max=length - 1)]
        masked = {"initial": -np.inf} if reduction is jnp.max else {}
        x = jnp.moveaxis(reduction(windows, axis=-1, where=source < stop, **masked), -1, axis)
    return x
