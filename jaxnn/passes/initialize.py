"""Random weights that keep the activations of a deep net near 1."""

import math

import jax
import numpy as np

from jaxnn.core import Graph, NetWeights, Op, WeightSpec, rules
from jaxnn.errors import Limit, located
from jaxnn.ops.ncnn import activation as act
from jaxnn.ops.ncnn import arithmetic, attention, pooling, resampling, slicing
from jaxnn.ops.ncnn import normalization as norm


def _usual_power(op: Op, *powers: float) -> float:
    return 1.0 if any(spec.fan_in for spec in op.weights()) else max(powers, default=1.0)


def _binary_power(op: arithmetic.BinaryOp, *powers: float) -> float:
    x, y = (*powers, op.b**2)[:2]
    return {"MUL": x * y, "DIV": x / (y or 1), "RDIV": y / (x or 1)}.get(op.op_type.name, x + y)


_output_power = rules(
    _usual_power,
    {
        act.Activated: lambda op, *_: 0.5 if op.activation_type else 1.0,
        act.ReLU | act.PReLU | act.ELU | act.CELU: lambda _, x: x / 2,
        act.GELU | act.Swish | act.HardSwish | act.Mish: lambda _, x: x / 2,
        act.Sigmoid | act.HardSigmoid | act.TanH | act.Threshold: lambda *_: 0.3,
        act.Clip: lambda op, x: x / 2 if op.min == 0 else x,
        act.GLU: lambda _, x: x * 0.3,
        arithmetic.BinaryOp: _binary_power,
        arithmetic.Eltwise: lambda op, *xs: math.prod(xs) if op.op_type.name == "PROD" else sum(xs),
        attention.Attention: lambda *_: 0.5,
        norm.Scale: lambda _, *xs: math.prod(xs),
        norm.GroupNorm | norm.InstanceNorm | norm.RMSNorm | norm.MVN | norm.Normalize: lambda *_: 1,
        pooling.Pooling1D: lambda op, x: 2 * x if op.pooling_type is pooling.Method.MAX else x,
        resampling.Interp | slicing.Crop: lambda _, x, *others: x,
        slicing.Concat: lambda _, *xs: sum(xs) / len(xs),
    },
)
"""With random weights, about what mean square the output has, given those of the inputs."""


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
        power = min(max(_output_power(node.op, *incoming), 1e-8), 1e8)
        powers |= dict.fromkeys(node.outputs, power)
    return weights
