"""What each group of channels is worth: its Fisher information (Theis et al., arXiv:1801.05787).

It estimates the squared change of the outputs if the group gave only its mean.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.core import Feeds, Graph, NetWeights
from jaxnn.core.execution import execute
from jaxnn.errors import require
from jaxnn.layers import cpu
from jaxnn.layers.linear import einsum
from jaxnn.passes.channels import Dependencies
from jaxnn.passes.channels.flow import Summed
from jaxnn.passes.logits import up_to_logits
from jaxnn.pruning.reconstruction import Moments

_DRAWS = 48


def ranker(
    graph: Graph,
    found: Dependencies,
    sums: Mapping[str, Summed],
    moments: Mapping[str, Moments],
    samples: Sequence[Feeds],
) -> Callable[[NetWeights, int], np.ndarray]:
    """A function of the weights and of a round, each of which has samples of its own."""
    part = up_to_logits(graph)

    def projection(weights: NetWeights, feeds: Feeds, key: Array) -> Array:
        """The mean square of its change is that of the outputs', each in its own deviations."""
        total = jnp.zeros(())
        for index, y in enumerate(execute(part, weights, feeds, part.outputs)):
            if jnp.issubdtype(y.dtype, jnp.floating):
                signs = jax.random.rademacher(jax.random.fold_in(key, index), y.shape, y.dtype)
                spread = y.std() + 0.1 * abs(y).mean() + 1e-12
                total += (signs * y).sum() / jax.lax.stop_gradient(spread * y.size**0.5)
        return total

    def effects(own: Any, rest: NetWeights, feeds: Feeds, key: Array) -> Array:
        gradients = jax.grad(lambda own: projection({**rest, **own}, feeds, key))(own)
        total = jnp.zeros(found.count)
        for layer, summed in sums.items():
            change = _by_input(own[layer], gradients[layer], summed, moments[layer].mean)
            total = total.at[found.groups[summed.ids]].add(change)
        return total

    program = jax.jit(effects, compiler_options=cpu.training_options())

    def worth(weights: NetWeights, round_: int) -> np.ndarray:
        own = jax.device_put({layer: weights[layer] for layer in sums})
        rest = jax.device_put({layer: x for layer, x in weights.items() if layer not in own})
        draws = range(round_ * _DRAWS, (round_ + 1) * _DRAWS)
        each = [program(own, rest, samples[n % len(samples)], jax.random.key(n)) for n in draws]
        require(np.isfinite(each).all(), "has gradients that are not finite on the samples")
        return np.square(np.array(each, float)).mean(0)

    return worth


def _by_input(own: Any, gradients: Any, summed: Summed, mean: np.ndarray) -> Array:
    """For each input channel, the derivative by a factor on its distance from its mean."""
    inputs, outputs = own["weight"].shape[-2:]
    groups = len(summed.ids) // inputs
    kernel, slope = (
        x["weight"].reshape(-1, inputs, groups, outputs // groups) for x in (own, gradients)
    )
    change = (kernel * slope).sum((0, 3)).T.ravel()
    if not summed.takes_shift:
        return change
    shift = einsum("tigo,go->gi", kernel, gradients["bias"].reshape(groups, -1))
    return change - np.float32(mean) * shift.ravel()
