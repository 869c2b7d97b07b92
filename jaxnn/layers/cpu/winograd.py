"""Winograd's 3x3 convolution F(m, 3), after Lavin and Gray (arXiv:1509.09308).

Each m x m tile of the output costs (m + 2)^2 products for a pair of channels, instead of 9 m^2.
"""

import math
from functools import cache, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn.layers.cpu import xla
from jaxnn.layers.linear import matmul
from jaxnn.layers.padding import pad

_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2)}
"""Where the polynomials are evaluated, besides infinity, for each size of tile."""
_TILES_AT_ONCE = 800


@cache
def _matrices(tile: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The Toom-Cook transforms of the input, the kernel and the output."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])

    interpolation = np.linalg.inv(evaluation(tile + 2)).T
    # Moving the denominators into the kernel leaves small integers, exact in any float type.
    points = np.array(_POINTS[tile])
    denominators = np.append((points[:, None] - points + np.eye(len(points))).prod(1), 1)[:, None]
    return np.rint(interpolation * denominators), evaluation(3) / denominators, evaluation(tile).T


def _both_axes(matrix: np.ndarray, x: Any) -> Any:
    """Transforms the first two axes, which it joins. NumPy arrays stay on the host."""
    product = np.matmul if isinstance(x, np.ndarray) else matmul
    return product(np.kron(matrix, matrix).astype(x.dtype), x.reshape(matrix.shape[1] ** 2, -1))


def transform_kernel(kernel: Any, tile: int) -> Any:
    """`(3, 3, in, out)` to `((tile + 2)**2, in, out)`."""
    return _both_axes(_matrices(tile)[1], kernel).reshape(-1, *kernel.shape[2:])


def _tiles(x: Array, tile: int) -> tuple[Array, int, int]:
    """The transformed input, `((tile + 2)**2, tiles, in)`, and the rows and columns of tiles."""
    b = _matrices(tile)[0].astype(x.dtype)
    height, width = x.shape[1] - 2, x.shape[2] - 2
    rows, cols = -(-height // tile), -(-width // tile)

    def along(x: Array, axis: int, count: int, place: int) -> Array:
        """One sum for all rows of `b`, zeros and all: XLA would join several on one core."""
        stop = (count - 1) * tile + 1
        parts = (lax.slice_in_dim(x, i, i + stop, tile, axis) for i in range(len(b)))
        columns = b.T.reshape(len(b), *[1] * place, len(b), *[1] * (x.ndim - place))
        return reduce(jnp.add, (jnp.expand_dims(p, place) * f for p, f in zip(parts, columns)))

    # Fused, XLA would compute each step again for every tap of the next.
    x = xla.stored(pad(x, [(0, 0), (0, rows * tile - height), (0, cols * tile - width)]))
    x = xla.stored(along(x, 1, rows, 0))
    x = xla.stored(along(x, 3, cols, 1))
    return x.reshape(len(b) ** 2, -1, x.shape[-1]), rows, cols


def _at_once(x: Array, transformed: Array, tile: int) -> Array:
    v, rows, cols = _tiles(x, tile)
    y = _both_axes(_matrices(tile)[2], matmul(v, transformed))
    y = y.reshape(tile, tile, len(x), rows, cols, -1).transpose(2, 3, 0, 4, 1, 5)
    return y.reshape(len(x), rows * tile, cols * tile, -1)[:, : x.shape[1] - 2, : x.shape[2] - 2]


def convolution(x: Array, transformed: Array) -> Array:
    """The unpadded convolution of `(batch, h, w, in)` with a kernel from `transform_kernel`.

    It takes a few images at a time, or a band of a large one, so as to stay in the cache.
    """
    tile = math.isqrt(len(transformed)) - 2
    height, width = x.shape[1] - 2, x.shape[2] - 2
    rows, cols = -(-height // tile), -(-width // tile)
    if (bands := min(rows * cols // _TILES_AT_ONCE, rows)) <= 1:
        return xla.in_chunks(
            lambda x: _at_once(x, transformed, tile), x, _TILES_AT_ONCE // (rows * cols)
        )
    step = -(-rows // bands) * tile
    bands = -(-height // step)
    x = pad(x, [(0, 0), (0, bands * step - height)])

    def band(index: Array) -> Array:
        start = index // bands, index % bands * step, 0 * index, 0 * index
        return _at_once(lax.dynamic_slice(x, start, (1, step + 2, *x.shape[2:])), transformed, tile)

    y = lax.map(band, np.arange(len(x) * bands))
    return y.reshape(len(x), bands * step, width, -1)[:, :height]


def kernel_gradient(x: Array, y: Array, tile: int) -> Array:
    """From the input, and the output's gradient as it is padded to give that of the input."""
    (_, g, a), (v, rows, cols) = _matrices(tile), _tiles(y, tile)
    x = pad(x, [(0, 0), (0, rows * tile - x.shape[1]), (0, cols * tile - x.shape[2])])
    x = x.reshape(len(x), rows, tile, cols, tile, -1).transpose(2, 4, 5, 0, 1, 3)
    products = matmul(_both_axes(a.T, x).reshape(len(v), -1, v.shape[1]), v)
    return _both_axes(g.T[::-1], products).reshape(3, 3, *products.shape[1:])
