"""Sliding windows over the leading axes of an array whose last axis holds the channels."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn.errors import Error
from jaxnn.layers.arithmetic import floating
from jaxnn.layers.shapes import expect

Sizes = Sequence[int]
"""One number for each spatial axis."""


def per_axis(value: int | Sizes, rank: int) -> tuple[int, ...]:
    sizes = (int(value),) * rank if isinstance(value, int | np.integer) else tuple(value)
    if len(sizes) != rank:
        raise Error(f"expects one number, or one for each of {rank} spatial axes, but got {sizes}")
    return sizes


def leading(sizes: int | Sizes, x: Array) -> Sizes:
    """For some of the leading axes of `x`. One number stands for all but the channels."""
    sizes = per_axis(sizes, x.ndim - 1) if isinstance(sizes, int | np.integer) else sizes
    if not 0 < len(sizes) <= x.ndim:
        raise Error(f"expects `x` of at least {len(sizes) or 2} axes, but got {x.shape}")
    return sizes


def spans(window: Sizes, dilation: Sizes) -> tuple[int, ...]:
    """The extent of a dilated window."""
    return tuple((size - 1) * step + 1 for size, step in zip(window, dilation))


def positions(sizes: Sizes, span: Sizes, stride: Sizes) -> tuple[int, ...]:
    """How many times a window fits along each axis.

    >>> positions((7, 8), span=(3, 3), stride=(2, 2))
    (3, 3)
    """
    sizes = tuple(sizes[: len(span)])
    if any(size < extent for size, extent in zip(sizes, span)):
        raise Error(f"needs a larger input: its window {tuple(span)} exceeds the padded {sizes}")
    return tuple((size - extent) // step + 1 for size, extent, step in zip(sizes, span, stride))


def taps(x: Array, window: Sizes, stride: Sizes, dilation: Sizes | int = 1) -> Iterator[Array]:
    """For each element of the window, in row-major order, what it sees at every position."""
    dilation = per_axis(dilation, len(window))
    reach = spans(positions(x.shape, spans(window, dilation), stride), stride)
    for element in itertools.product(*map(range, window)):
        start = [index * step for index, step in zip(element, dilation)]
        stop = [first + length for first, length in zip(start, reach)]
        yield lax.slice(x, [*start, 0], [*stop, x.shape[-1]], [*stride, 1])


def unfold(x: Array, window: int | Sizes, stride: int | Sizes, dilation: Sizes | int = 1) -> Array:
    """Every window: `(*spatial, channels)` to `(*positions, elements, channels)`.

    >>> unfold(jnp.ones((5, 5, 2)), 3, 1).shape
    (3, 3, 9, 2)
    """
    window, stride = per_axis(window, x.ndim - 1), per_axis(stride, x.ndim - 1)
    return jnp.stack(list(taps(x, window, stride, dilation)), axis=-2)


def fold(
    patches: Array,
    size: int | Sizes,
    window: int | Sizes,
    stride: int | Sizes,
    dilation: Sizes | int = 1,
) -> Array:
    """The transpose of `unfold`: adds `(*positions, elements, channels)` into `(*size, channels)`.

    >>> fold(jnp.ones((2, 2, 1)), size=3, window=2, stride=1)[:, 0].tolist()
    [1.0, 2.0, 1.0]
    """
    patches = floating(patches)
    canvas = jnp.zeros_like(patches, shape=(*per_axis(size, patches.ndim - 2), patches.shape[-1]))
    linear = partial(unfold, window=window, stride=stride, dilation=dilation)
    expect("patches", patches, *jax.eval_shape(linear, canvas).shape)
    return jax.linear_transpose(linear, canvas)(patches)[0]
