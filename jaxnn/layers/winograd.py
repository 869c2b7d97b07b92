"""Winograd's 3x3 convolution F(m, 3), after Lavin and Gray (arXiv:1509.09308).

Each m x m tile of the output costs (m + 2)^2 products for a pair of channels, instead of 9 m^2.
"""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxnn.layers.linear import einsum, matmul
from jaxnn.layers.padding import pad

_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2)}
"""Where the polynomials are evaluated, besides infinity, for each size of tile."""


def _matrices(tile: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The Toom-Cook transforms of the input, the kernel and the output."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])

    interpolation = np.linalg.inv(evaluation(tile + 2)).T
    # Moving the denominators into the kernel leaves small integers, exact in any float type.
    points = np.array(_POINTS[tile])
    denominators = np.append((points[:, None] - points + np.eye(len(points))).prod(1), 1)[:, None]
    return np.rint(interpolation * denominators), evaluation(3) / denominators, evaluation(tile).T


@partial(jax.jit, static_argnames="tile")
def transform_kernel(kernel: Array, tile: int) -> Array:
    """`(3, 3, in, out)` to `(tile + 2, tile + 2, in, out)`."""
    g = _matrices(tile)[1].astype(kernel.dtype)
    return einsum("ai,bj,ijco->abco", g, g, kernel)


def convolution(x: Array, transformed: Array) -> Array:
    """The unpadded convolution of `x`, `(h, w, in)`, with a kernel from `transform_kernel`."""
    n, _, channels, features = transformed.shape
    tile = n - 2
    b, _, a = (matrix.astype(x.dtype) for matrix in _matrices(tile))
    height, width = x.shape[0] - 2, x.shape[1] - 2
    rows, cols = -(-height // tile), -(-width // tile)
    x = pad(x, [(0, rows * tile - height), (0, cols * tile - width)])

    # One axis at a time. Without the barrier, XLA recomputes the first for every tap of the second.
    v: Any = sum(b[:, i, None, None, None] * x[i : i + rows * tile : tile] for i in range(n))
    v = lax.optimization_barrier(v)[:, None]
    v = sum(b[:, j, None, None, None] * v[..., j : j + cols * tile : tile, :] for j in range(n))

    y = matmul(v.reshape(n * n, -1, channels), transformed.reshape(n * n, channels, features))
    y = matmul(np.kron(a, a), y.reshape(n * n, -1)).reshape(tile, tile, rows, cols, features)
    return y.transpose(2, 0, 3, 1, 4).reshape(rows * tile, cols * tile, features)[:height, :width]
