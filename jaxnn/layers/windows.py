"""Sliding windows over the leading axes of an array whose last axis holds the channels."""

import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnn.errors import Error
from jaxnn.layers.arithmetic import floating

Sizes = Sequence[int]
"""One number for each spatial axis."""


def per_axis(value: int | Sizes, rank: int) -> tuple[int, ...]:
    return (value,) * rank if isinstance(value, int) else tuple(value)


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


def unfold(x: Array, window: Sizes, stride: Sizes, dilation: Sizes | int = 1) -> Array:
    """Every window: `(*spatial, channels)` to `(*positions, elements, channels)`."""
    return jnp.stack(list(taps(x, window, stride, dilation)), axis=-2)


def fold(
    patches: Array, size: Sizes, window: Sizes, stride: Sizes, dilation: Sizes | int = 1
) -> Array:
    """The transpose of `unfold`: adds the windows into an array of shape `(*size, channels)`."""
    patches = floating(patches)
    canvas = jnp.zeros_like(patches, shape=(*size, patches.shape[-1]))
    return jax.linear_transpose(lambda x: unfold(x, window, stride, dilation), canvas)(patches)[0]
