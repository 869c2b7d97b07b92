"""Folds BatchNorm, Scale and activations into the ncnn layer before them, as ncnnoptimize does."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxnn.core import Builder, Graph, Model, NetWeights, Node, Op, Shape, Weights, rewrite, rules
from jaxnn.ops.ncnn.activation import Activation, Clip, HardSwish, Projection, ReLU
from jaxnn.ops.ncnn.convolution import Convolution
from jaxnn.ops.ncnn.linear import InnerProduct
from jaxnn.ops.ncnn.normalization import BatchNorm, Scale

_DEVIATION_FOR_ZERO = 1e-4


_fusion: Callable[[Op], Any] = rules(
    lambda _: None,
    {
        ReLU: lambda op: (
            (Activation.LEAKY_RELU, (op.slope,)) if op.slope else (Activation.RELU, ())
        ),
        Clip: lambda op: (Activation.CLIP, (op.min, op.max)),
        HardSwish: lambda op: (Activation.HARD_SWISH, (op.alpha, op.beta)),
    },
)
"""The activation type and parameters with which another layer can end in an op."""


def fold(graph: Graph, weights: NetWeights, shapes: Mapping[str, Shape]) -> Model:
    """A layer keeps its name, and takes the output of the last that it absorbs.

    `shapes` has those of the blobs, as far as they are known.
    """
    absorbed: set[str] = set()

    def absorbing(builder: Builder, node: Node) -> Node | None:
        arrays = builder.weights
        if isinstance(node.op, Convolution) and len(shapes.get(node.inputs[0], ())) == 1:
            node, arrays[node.name] = _as_inner_product(node, node.op, arrays[node.name])
        # With a matrix, the channels of a BatchNorm are InnerProduct's rows and not its outputs.
        on_rows = isinstance(node.op, InnerProduct) and len(shapes.get(node.outputs[0], ())) != 1
        while isinstance(op := node.op, Projection) and node.name in arrays:
            after = graph.consumers[node.outputs[0]]
            if op.activation_type or len(after) != 1 or node.outputs[0] in graph.outputs:
                break
            if fused := _fusion(after[0].op):
                op = op.edited(activation_type=fused[0], activation_params=fused[1])
            elif not on_rows and (affine := _affine(after[0], arrays, op.num_output)):
                own, (factor, shift) = arrays[node.name], affine
                op = op.edited(bias_term=1)
                arrays[node.name] = {
                    "weight": np.asarray(own["weight"]) * factor,
                    "bias": np.asarray(own.get("bias", 0), np.float32) * factor + shift,
                }
            else:
                break
            absorbed.add(after[0].name)
            node = replace(node, op=op, outputs=after[0].outputs)
        return None if node.name in absorbed else node

    return rewrite(graph, weights, absorbing)


def _affine(node: Node, weights: NetWeights, channels: int) -> tuple[np.ndarray, np.ndarray] | None:
    own = {name: np.asarray(array) for name, array in weights.get(node.name, {}).items()}
    if not isinstance(node.op, BatchNorm | Scale) or len(own.get("scale", ())) != channels:
        return None
    if isinstance(node.op, Scale):
        return own["scale"], own.get("bias", np.zeros_like(own["scale"]))
    deviation = np.sqrt(own["var"] + node.op.eps)
    factor = own["scale"] / np.where(deviation == 0, _DEVIATION_FOR_ZERO, deviation)
    return factor, own["bias"] - own["mean"] * factor


def _as_inner_product(node: Node, op: Convolution, weights: Weights) -> tuple[Node, Weights]:
    """ncnn takes a Convolution of a vector for an InnerProduct in float only."""
    dense = InnerProduct.of(
        **{name: x for name in InnerProduct.declared() if (x := getattr(op, name))}
    )
    return replace(node, op=dense), {**weights, "weight": weights["weight"][0, 0]}
