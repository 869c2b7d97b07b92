"""The activation functions that `jax.nn` lacks, or has in another form."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxnn.layers import cpu
from jaxnn.layers.arithmetic import floating
from jaxnn.layers.shapes import expect_per_channel


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def clip(x: Array, low: float, high: float | None = None) -> Array:
    """`jnp.clip` to fixed bounds, at which the derivative is 0."""
    return cpu.clip(x, low, high)


@clip.defjvp
def _clip_jvp(
    low: float, high: float | None, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    # The result is all that the backward pass needs. Left to fuse, XLA would keep the argument too,
    # and compute the result again for each use.
    y = cpu.stored(clip(*primals, low, high))
    return y, jnp.where(y > low if high is None else (y > low) & (y < high), *tangents, 0)


@jax.custom_jvp
def finite(x: Array) -> Array:
    """Infinities become the largest float. The gradient passes as if they had stayed."""
    largest = float(jnp.finfo(x.dtype).max)
    return cpu.clip(x, -largest, largest)


finite.defjvp(lambda primals, tangents: (finite(*primals), tangents[0]))


def relu(x: Array, slope: float | Array = 0.0) -> Array:
    """A rectifier of `(..., channels)`, leaky by a number or by factors `(channels,)`.

    >>> relu(jnp.array([-2.0, 3.0]), 0.25).tolist()
    [-0.5, 3.0]
    """
    expect_per_channel(jnp.shape(x), slope=slope)
    x = floating(x)
    if isinstance(slope, float) and slope == 0:
        return clip(x, 0.0)
    return jnp.where(x < 0, x * slope, x)


def hard_sigmoid(x: Array, alpha: float = 1 / 6, beta: float = 0.5) -> Array:
    """`alpha * x + beta`, held between 0 and 1, for `x` of any shape.

    >>> hard_sigmoid(jnp.array([-4.0, 0.0, 4.0])).tolist()
    [0.0, 0.5, 1.0]
    """
    return jnp.clip(floating(x) * alpha + beta, 0, 1)


def hard_swish(x: Array, alpha: float = 1 / 6, beta: float = 0.5) -> Array:
    """`x * hard_sigmoid(x)`, for `x` of any shape.

    >>> hard_swish(jnp.array([0.0, 4.0])).tolist()
    [0.0, 4.0]
    """
    return x * hard_sigmoid(x, alpha, beta)


def shrink(x: Array, threshold: float, bias: float = 0.0) -> Array:
    """Zero within the threshold; beyond it, `x`, of any shape, moved toward zero by `bias`.

    >>> shrink(jnp.array([-3.0, 0.5]), 1.0, bias=1.0).tolist()
    [-2.0, 0.0]
    """
    x = floating(x)
    return jnp.where(x < -threshold, x + bias, jnp.where(x > threshold, x - bias, 0))
