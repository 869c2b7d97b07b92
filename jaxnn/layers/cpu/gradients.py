"""The gradient of a convolution's kernel. Arrays have a leading batch axis."""

import math

import jax.numpy as jnp
from jax import Array

from jaxnn.layers.cpu import patches, winograd, xla
from jaxnn.layers.definitions import Geometry
from jaxnn.layers.windows import spans


def of_kernel(x: Array, y: Array, g: Geometry, tile: int | None) -> Array:
    """A product over all positions, of one array and the patches or Winograd's tiles of the other.

    Those of `y` are the better ones: the gradient of the input has the same tiles, and XLA is slow
    to transpose the product's left factor, which is then only `x`.
    """
    rank, (inputs, outputs) = len(g.window), g.kernel[-2:]
    if not tile and (math.prod(g.window) == 1 or max(g.stride) > 1 or outputs > 2 * inputs):
        return _over_rows(patches.matrix(x, g), y.reshape(-1, outputs)).reshape(g.kernel)
    reach = spans(g.window, g.dilation)
    padding = tuple((n - 1 - before, n - 1 - after) for n, (before, after) in zip(reach, g.padding))
    back = Geometry(g.output, (*g.window, outputs, inputs), g.stride, g.dilation, padding)
    if tile:
        return winograd.kernel_gradient(x, back.padded(y), tile)
    kernel = _over_rows(x.reshape(-1, inputs), patches.matrix(y, back))
    return jnp.flip(jnp.moveaxis(kernel.reshape(inputs, *g.window, outputs), 0, -2), range(rank))


def _over_rows(a: Array, b: Array) -> Array:
    """`a.T @ b`, by transposing either `a`, or else `b` and the result."""
    if a.size <= b.size + a.shape[1] * b.shape[1]:
        return xla.product(a.T, b)
    return xla.stored(xla.product(b.T, a)).T
