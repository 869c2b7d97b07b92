"""Symmetric int8 arithmetic, in which a number is `integers / scale`.

The integers are held as floats, so that gradients pass through them. The derivative by a
scale is then that of learned step sizes (Esser et al., arXiv:1902.08153).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxnn.layers import linear
from jaxnn.layers.integer.rounding import rounded, straight_through
from jaxnn.layers.integer.sums import exact_sum
from jaxnn.layers.padding import pad

LARGEST = 127


class Quantized(NamedTuple):
    integers: Array
    scale: Array


def quantize(x: Array, scale: Array) -> Array:
    """The integers for `x`.

    >>> quantize(jnp.array([0.25, -1.25, 99.0]), 2.0).tolist()
    [1.0, -3.0, 127.0]
    """
    return rounded(x * scale, -LARGEST, LARGEST)


def dynamic(x: Array, axes: int | tuple[int, ...] = -1) -> Quantized:
    """`x` at the scale that just fits its largest magnitude along some axes."""
    largest = lax.stop_gradient(abs(x).max(axes, keepdims=True))
    scale = LARGEST / jnp.where(largest > LARGEST * jnp.finfo(x.dtype).tiny, largest, LARGEST)
    return Quantized(quantize(x, scale), scale)


def step_size(scale: Array) -> Array:
    """What the integer 1 stands for. Tables give a channel of zeros the scale 0 or infinity."""
    usable = jnp.isfinite(scale) & (scale != 0)
    return jnp.where(usable, 1 / jnp.where(usable, scale, 1), 0)


def exact(product: Callable[[Array, Array], Array], x: Array, w: Array, terms: int) -> Array:
    """A bilinear `product` of integers with so many terms in each sum, rounded only at the end."""

    def summed(x: Array, w: Array) -> Array:
        if w.dtype == jnp.int8:  # The kernel was prepared for a product that sums bytes in int32.
            return product(x.astype(w.dtype), w).astype(x.dtype)
        total = exact_sum(product, x.astype(jnp.int32), w, terms, bits=7, largest=LARGEST + 1)
        return total.low.astype(x.dtype)

    return straight_through(summed, product, x, w)


def matmul(a: Quantized, b: Quantized) -> Array:
    """For scales that are one for each row of `a` and one for each column of `b`, or fewer."""
    total = exact(linear.matmul, a.integers, b.integers, a.integers.shape[-1])
    return total * step_size(a.scale * b.scale)


def dynamic_matmul(a: Array, b: Array | Quantized) -> Array:
    """Quantises each row of `a`, and each matrix of `b` unless it is so already."""
    return matmul(dynamic(a), b if isinstance(b, Quantized) else dynamic(b, (-2, -1)))


def block_matmul(a: Array, b: Quantized, block: int) -> Array:
    """Both have a scale for each run of `block` terms: `b.scale` is `(blocks, columns)`."""
    blocks, columns = b.scale.shape
    filler = (0, blocks * block - len(b.integers))
    rows = pad(a, [(0, 0), filler]).reshape(len(a), blocks, block).swapaxes(0, 1)
    integers = pad(b.integers, [filler]).reshape(blocks, block, columns)
    return dynamic_matmul(rows, Quantized(integers, b.scale[:, None])).sum(0)
