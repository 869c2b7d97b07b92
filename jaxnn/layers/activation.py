"""The activation functions that `jax.nn` lacks, or has without their parameters."""

import jax
import jax.numpy as jnp
from jax import Array


def relu(x: Array, slope: float | Array = 0.0) -> Array:
    """A rectifier, leaky by a number or by a factor for each channel."""
    if isinstance(slope, float) and slope == 0:
        return jax.nn.relu(x)
    return jnp.where(x < 0, x * slope, x)


def hard_sigmoid(x: Array, alpha: float = 1 / 6, beta: float = 0.5) -> Array:
    """`alpha * x + beta`, held between 0 and 1."""
    return jnp.clip(x * alpha + beta, 0, 1)


def hard_swish(x: Array, alpha: float = 1 / 6, beta: float = 0.5) -> Array:
    """`x * hard_sigmoid(x)`."""
    return x * hard_sigmoid(x, alpha, beta)


def shrink(x: Array, threshold: float, bias: float = 0.0) -> Array:
    """Zero within the threshold; beyond it, `x` moved toward zero by `bias`."""
    return jnp.where(x < -threshold, x + bias, jnp.where(x > threshold, x - bias, 0))
