"""Pooling of `(*spatial, channels)` arrays."""

from collections.abc import Callable
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn.layers import cpu
from jaxnn.layers.arithmetic import floating
from jaxnn.layers.padding import Padding, pad
from jaxnn.layers.windows import Sizes, per_axis, positions


def max_pool(x: Array, window: int | Sizes, stride: int | Sizes, padding: Padding = ()) -> Array:
    """The maximum of each window. One that lies wholly in the padding gives the lowest float."""
    x = floating(x)
    padded = pad(x, padding, float(jnp.finfo(x.dtype).min))
    return _reduce_windows(padded, lax.max, window, stride)


def sum_pool(x: Array, window: int | Sizes, stride: int | Sizes, padding: Padding = ()) -> Array:
    """The sum of each window."""
    return _reduce_windows(pad(x, padding), lax.add, window, stride)


def average_pool(
    x: Array, window: int | Sizes, stride: int | Sizes, padding: Padding = ()
) -> Array:
    """The mean of the elements of `x` in each window. To count the padding, pad `x` first.

    >>> average_pool(jnp.array([[2.0], [4.0]]), 2, 1, [(1, 0)])[:, 0].tolist()
    [2.0, 3.0]
    """
    x, rank = floating(x), x.ndim - 1
    window, stride = per_axis(window, rank), per_axis(stride, rank)
    total = sum_pool(x, window, stride, padding)
    counts = []
    for axis, (before, _) in enumerate(padding or [(0, 0)] * rank):
        start = np.arange(total.shape[axis]) * stride[axis] - before
        counts.append(np.diff(np.clip([start, start + window[axis]], 0, x.shape[axis]), axis=0)[0])
    return total / reduce(jnp.multiply, np.ix_(*counts))[..., None].astype(x.dtype)


def adaptive_pool(x: Array, size: Sizes, reduction: Callable[..., Array] = jnp.mean) -> Array:
    """Pools to the given spatial size, with `jnp.mean` or `jnp.max`, as PyTorch does."""
    x = floating(x)
    for axis, elements in enumerate(size):
        length, index = x.shape[axis], np.arange(elements)[:, None]
        start, stop = index * length // elements, -(-(index + 1) * length // elements)
        # The windows differ in length: gather the longest, and mask what lies beyond each.
        source = start + np.arange((stop - start).max())
        windows = jnp.moveaxis(x, axis, -1)[..., source.clip(max=length - 1)]
        masked = {"initial": -np.inf} if reduction is jnp.max else {}
        x = jnp.moveaxis(reduction(windows, axis=-1, where=source < stop, **masked), -1, axis)
    return x


def _reduce_windows(
    x: Array, combine: Callable[..., Array], window: int | Sizes, stride: int | Sizes
) -> Array:
    window, stride = per_axis(window, x.ndim - 1), per_axis(stride, x.ndim - 1)
    positions(x.shape, window, stride)  # Refuses too small an input.
    return cpu.reduce_windows(x, combine, window, stride)
