"""A layer apart from its fused activation, for what training puts between the two."""

from collections.abc import Callable
from dataclasses import replace

from jax import Array

from jaxnn.core import Op, rules
from jaxnn.layers.activation import clip
from jaxnn.ops.ncnn.activation import Activation, Projection
from jaxnn.ops.tflite.declaration import Fused

Parts = tuple[Op, Callable[[Array], Array]]


def _of_operator(op: Fused) -> Parts:
    def activation(x: Array) -> Array:
        return clip(x, *op.bounds) if op.fused_activation_function else x

    return replace(op, fused_activation_function=0), activation


separated: Callable[[Op], Parts] = rules(
    lambda op: (op, lambda x: x),
    {
        Projection: lambda op: (op.edited(activation_type=Activation.NONE), op.activate),
        Fused: _of_operator,
    },
)
