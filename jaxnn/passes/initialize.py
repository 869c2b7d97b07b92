"""Random weights that keep the activations of a deep net near 1."""

import math

import jax
import numpy as np

from jaxnn.core import Graph, NetWeights, WeightSpec
from jaxnn.errors import Limit, located


def random_array(spec: WeightSpec, rng: np.random.Generator, power: float = 1.0) -> jax.Array:
    """A kernel is scaled to give a mean square of 1, from inputs of the given mean square."""
    std = (spec.fan_in * power) ** -0.5 if spec.fan_in else spec.std
    values = rng.standard_normal(spec.shape, np.float32)
    values *= std
    values += spec.mean
    return jax.device_put(values)


def initialize(graph: Graph, seed: int) -> NetWeights:
    """Needs no input shape: the mean square of each blob is estimated from layer to layer."""
    with located(graph.source):  # No file vouches for these sizes.
        specs = (spec for node in graph.every_node for spec in node.op.weights())
        Limit.RANDOM_WEIGHTS.check(sum(math.prod(spec.shape) for spec in specs))
    rng = np.random.default_rng(seed)
    powers: dict[str, float] = {}
    weights = {}
    for node in graph.every_node:
        incoming = [powers.get(name, 1.0) for name in node.inputs]
        own = {spec.name: random_array(spec, rng, *incoming[:1]) for spec in node.op.weights()}
        if own:
            weights[node.name] = own
        power = min(max(graph.dialect.output_power(node.op, *incoming), 1e-8), 1e8)
        powers |= dict.fromkeys(node.outputs, power)
    return weights
