"""An optimiser for nets whose BatchNorm has been folded away."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxnn.variables.kinds import ActivationScale

_LEAST_SCALE = 0.02
_STEEP = 10.0
"""With a steeper gradient Adam's steps are too large, as for a bias among tiny activations."""
_RANGE_RATE = 5e-3
"""An int8 scale learns faster than the weights: it may have to double in a short run."""


class _Origins(NamedTuple):
    started_at_zero: Any
    """For each array, whether it had nothing but zeros when training began."""


def rms(x: Any) -> Any:
    return jnp.sqrt(jnp.mean(jnp.square(x)))


def _scale_by_size() -> optax.GradientTransformationExtraArgs:
    """An array that starts at zero has no size to go by, and takes at least Adam's own steps."""

    def init(params: Any) -> _Origins:
        return _Origins(jax.tree.map(lambda x: ~jnp.any(x), params))

    def update(updates: Any, state: _Origins, params: Any, *, gradients: Any) -> Any:
        def scaled(step: Any, x: Any, gradient: Any, from_zero: Any) -> Any:
            adams = jnp.where(from_zero, jnp.minimum(_STEEP / rms(gradient), 1), 0)
            return step * jnp.maximum(rms(x), jnp.maximum(adams, _LEAST_SCALE)).astype(step.dtype)

        return jax.tree.map(scaled, updates, params, gradients, state.started_at_zero), state

    return optax.GradientTransformationExtraArgs(init, update)


def relative_adam(rate: float = 3e-3, steps: int | None = None) -> optax.GradientTransformation:
    """Adam, with each step a fraction of the size of the array that it changes.

    Folding BatchNorm leaves layers whose weights differ in size a thousandfold, so that no
    absolute rate suits them all. An array that starts at zero, such as a fresh bias, moves as with
    plain Adam. The rate warms up and, given the number of `steps`, then decays.

    >>> optimizer, weights = relative_adam(), jnp.array([100.0])
    >>> step, _ = optimizer.update(jnp.ones(1), optimizer.init(weights), weights)
    >>> round(float(step[0]), 3)
    -0.015
    """
    if steps is None:
        schedule = optax.warmup_constant_schedule(rate / 20, rate, 20)
    else:
        schedule = optax.warmup_cosine_decay_schedule(rate / 20, rate, steps // 10, max(steps, 1))

    def is_range(params: Any) -> Any:
        return jax.tree.map(
            lambda x: isinstance(x, ActivationScale),
            params,
            is_leaf=lambda x: isinstance(x, nnx.Variable),
        )

    chain = optax.chain(
        optax.scale_by_adam(b2=0.99),
        _scale_by_size(),
        optax.masked(optax.scale(max(_RANGE_RATE / rate, 3.0) if rate else 0.0), is_range),
        optax.scale_by_learning_rate(schedule),
    )

    def update(gradients: Any, state: Any, params: Any = None, **_: Any) -> Any:
        return chain.update(gradients, state, params, gradients=gradients)

    return optax.GradientTransformationExtraArgs(chain.init, update)
