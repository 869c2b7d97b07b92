"""Normalisation."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxnn.errors import require
from jaxnn.layers.arithmetic import floating, rsqrt, sqrt
from jaxnn.layers.padding import halves
from jaxnn.layers.pooling import sum_pool
from jaxnn.layers.shapes import expect, expect_per_channel

Axes = int | Sequence[int] | None


def rms_norm(x: Array, axes: Axes, eps: float) -> Array:
    """Scales `x`, of any shape, to a mean square of 1 over the axes.

    >>> rms_norm(jnp.array([2.0, -2.0]), -1, eps=0.0).tolist()
    [1.0, -1.0]
    """
    return x * rsqrt(jnp.mean(jnp.square(floating(x)), axes, keepdims=True) + eps)


def layer_norm(x: Array, axes: Axes, eps: float) -> Array:
    """Shifts and scales `x`, of any shape, to mean 0 and variance 1 over the axes.

    >>> layer_norm(jnp.array([1.0, 5.0]), -1, eps=0.0).tolist()
    [-1.0, 1.0]
    """
    return rms_norm(x - jnp.mean(x, axes, keepdims=True), axes, eps)


def group_norm(x: Array, groups: int, eps: float) -> Array:
    """`layer_norm` of `(*spatial, channels)` over all positions and each group of the channels.

    >>> group_norm(jnp.array([[1.0, 5.0, 0.0, 2.0]]), 2, eps=0.0).tolist()
    [[-1.0, 1.0, -1.0, 1.0]]
    """
    require(x.shape[-1] % groups == 0, f"cannot split {x.shape[-1]} channels into {groups} groups")
    return layer_norm(x.reshape(-1, groups, x.shape[-1] // groups), (0, 2), eps).reshape(x.shape)


def batch_norm(
    x: Array, mean: Array, variance: Array, factor: Array, bias: Array, eps: float
) -> Array:
    """Normalises `(..., channels)` with stored statistics. The other arrays are `(channels,)`.

    A deviation of exactly 0 counts as 1e-4.

    >>> one = jnp.ones(1)
    >>> batch_norm(jnp.array([[5.0]]), one, 4 * one, one, one, eps=0.0).tolist()
    [[3.0]]
    """
    expect_per_channel(jnp.shape(x), mean=mean, variance=variance, factor=factor, bias=bias)
    deviation = sqrt(floating(variance) + eps)
    factor = factor / jnp.where(deviation == 0, 1e-4, deviation)
    return x * factor + (bias - mean * factor)


def local_response_norm(
    x: Array, size: int, alpha: float, beta: float, bias: float, *, across_channels: bool = True
) -> Array:
    """Divides `(h, w, channels)` by a power of the mean square of its neighbours.

    >>> local_response_norm(jnp.full((1, 1, 1), 2.0), 1, alpha=1.0, beta=1.0, bias=0.0).tolist()
    [[[0.5]]]
    """
    expect("x", x, "h", "w", "channels")
    window = (1, 1, size) if across_channels else (size, size, 1)
    padding = [halves(elements - 1, extra_first=True) for elements in window]
    energy = sum_pool(jnp.square(floating(x))[..., None], window, 1, padding)[..., 0]
    base = bias + alpha / (size if across_channels else size**2) * energy
    if beta == 0.75:  # Caffe's default. XLA takes roots of whole vectors, but not powers.
        return x * (root := lax.rsqrt(base)) * lax.sqrt(root)
    return x * base**-beta
