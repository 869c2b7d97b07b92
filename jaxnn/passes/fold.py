"""Folds scaling, shifting and activations into the layer before them, as ncnnoptimize does."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxnn.core import (
    Arrays,
    Builder,
    Graph,
    Model,
    NetWeights,
    Node,
    Op,
    Shape,
    Weights,
    rewrite,
    rules,
)
from jaxnn.ops.ncnn import activation as ncnn
from jaxnn.ops.ncnn.arithmetic import BinaryOp, Dropout
from jaxnn.ops.ncnn.basic import MemoryData
from jaxnn.ops.ncnn.convolution import Convolution
from jaxnn.ops.ncnn.linear import InnerProduct
from jaxnn.ops.ncnn.normalization import BatchNorm, Bias, Scale
from jaxnn.ops.tflite.activation import RELU, RELU_0_TO_1
from jaxnn.ops.tflite.arithmetic import ADD, DIV, MUL, SUB
from jaxnn.ops.tflite.declaration import Fused, Operator
from jaxnn.ops.tflite.linear import Filter
from jaxnn.passes.bypass import named_blobs

_DEVIATION_FOR_ZERO = 1e-4
Affine = tuple[Any, Any]
"""A factor and a shift, each with the rank of the blob or with none."""


def _along_first(rank: int, *vectors: Any) -> Affine:
    factor, shift = (np.reshape(x, (-1, *[1] * (rank - 1))) for x in vectors)
    return factor, shift


def _batch_norm(op: BatchNorm, own: Arrays, rank: int) -> Affine:
    deviation = np.sqrt(own["var"] + op.eps)
    factor = own["scale"] / np.where(deviation == 0, _DEVIATION_FOR_ZERO, deviation)
    return _along_first(rank, factor, own["bias"] - own["mean"] * factor)


def _arithmetic(kind: str, value: Any) -> Affine | None:
    if value is None:
        return None
    if kind == "DIV":
        return (1 / value, 0) if np.all(value) else None
    return {"ADD": (1, value), "SUB": (1, -value), "RSUB": (-1, value), "MUL": (value, 0)}.get(kind)


def _binary(op: BinaryOp, own: Arrays, rank: int) -> Affine | None:
    value: Any = np.float32(op.b) if op.with_scalar else own.get("data")
    if np.ndim(value) == 1 and rank > 2:  # ncnn tries a vector on the channels first.
        value = value.reshape(-1, *[1] * (rank - 1))
    return _arithmetic(op.op_type.name, value if np.ndim(value) in (0, rank) else None)


def _operator(op: Fused, own: Arrays, rank: int) -> Affine | None:
    value = None if op.is_integer else own.get("input1")
    if value is None or value.ndim > rank or op.ins[1].quantized:
        return None
    return _arithmetic(op.kind, value.reshape((1,) * (rank - value.ndim) + value.shape))


_affine: Callable[..., Affine | None] = rules(
    lambda *_: None,
    {
        BatchNorm: _batch_norm,
        Scale: lambda op, own, rank: (
            _along_first(rank, own["scale"], own.get("bias", 0)) if own else None
        ),
        Bias: lambda op, own, rank: _along_first(rank, 1, own["bias"]) if rank > 2 else None,
        Dropout: lambda op, *_: (np.float32(op.scale), 0),
        BinaryOp: _binary,
        ADD | SUB | MUL | DIV: _operator,
    },
)
_channel_axis: Callable[[Op], int | None] = rules(
    lambda _: None,
    {
        ncnn.Projection: lambda op: None if op.activation_type or getattr(op, "term", 0) else 0,
        BatchNorm: lambda _: 0,
        InnerProduct: lambda op: None if op.activation_type or op.term else -1,
        Filter: lambda op: -1 if _is_plain(op) and {1, op.roles[2]} <= op.stored.keys() else None,
    },
)
"""For a layer whose kernel and bias can take an affine function, the axis of its outputs."""
_ncnn_activation: Callable[[Op], Any] = rules(
    lambda _: None,
    {
        ncnn.ReLU: lambda op: ("LEAKY_RELU", op.slope) if op.slope else ("RELU",),
        ncnn.Clip: lambda op: ("CLIP", op.min, op.max),
        ncnn.HardSwish: lambda op: ("HARD_SWISH", op.alpha, op.beta),
        ncnn.Sigmoid: lambda _: ("SIGMOID",),
        ncnn.Mish: lambda _: ("MISH",),
    },
)


def _is_plain(op: Fused) -> bool:
    return not op.fused_activation_function and not any(
        t and t.quantized for t in (*op.operands, op.out)
    )


def _both(first: Any, second: Any) -> Any:
    """Two clamps in turn are one, if their ranges meet."""
    ranges = [{"RELU": (0.0, ncnn.FLOAT_MAX), "CLIP": x[1:3]}.get(x[0]) for x in (first, second)]
    if not (ranges[0] and ranges[1]):
        return None
    low, high = max(ranges[0][0], ranges[1][0]), min(ranges[0][1], ranges[1][1])
    return ("CLIP", low, high) if low <= high else None


def _with_activation(op: Op, after: Op) -> Op | None:
    if isinstance(op, ncnn.Projection) and (found := _ncnn_activation(after)):
        if op.activation_type:
            found = _both((op.activation_type.name, *op.activation_params), found)
        return found and op.edited(
            activation_type=ncnn.Activation[found[0]], activation_params=found[1:]
        )
    is_fusible = isinstance(op, Fused) and _is_plain(op) and not op.only_moves
    if (
        is_fusible
        and isinstance(after, RELU)
        and not isinstance(after, RELU_0_TO_1)
        and op.kind in _FUSING
    ):
        return replace(op, fused_activation_function=after.activation)  # type: ignore[call-arg]
    return None


_FUSING = "CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D", "FULLY_CONNECTED", "ADD", "SUB", "MUL"
"""The operators whose activation every kernel and delegate of LiteRT applies."""


def ranks_of(shapes: Mapping[str, Shape]) -> dict[str, int]:
    return {name: len(shape) for name, shape in shapes.items()}


def fold(
    graph: Graph,
    weights: NetWeights,
    ranks: Mapping[str, int],
    may_change: Callable[[Node], bool],
) -> Model:
    """A layer keeps its name, and takes the output of the last that it absorbs.

    `ranks` has those of the blobs, as far as they are known.
    """
    absorbed, named = set[str](), named_blobs(graph)
    stored = {
        node.outputs[0]: node
        for node in graph.nodes
        if isinstance(node.op, MemoryData) and node.outputs and may_change(node)
    }

    def scaled(node: Node, own: Any, after: Node) -> Arrays | None:
        op: Any = node.op
        rank = ranks.get(node.outputs[0]) or getattr(op, "rank", -1) + 1
        factors = "scale" if isinstance(op, BatchNorm) else "weight"
        sources = [stored[name].name for name in after.inputs[1:] if name in stored] or [after.name]
        theirs = {key: np.asarray(x) for key, x in weights.get(sources[0], {}).items()}
        if (
            (axis := _channel_axis(op)) is None
            or factors not in own
            or not rank
            or not (affine := _affine(after.op, theirs, rank))
        ):
            return None
        kernel = np.asarray(own[factors])
        if not all(
            np.size(x) == 1 or np.size(x) == x.shape[axis] == kernel.shape[-1] for x in affine
        ):
            return None
        factor, shift = (np.float32(np.ravel(x)) for x in affine)
        bias = np.asarray(own.get("bias", np.zeros(kernel.shape[-1])), np.float32)
        return {
            **own,
            factors: kernel if (factor == 1).all() else kernel * factor,
            "bias": bias * factor + shift,
        }

    def absorbing(builder: Builder, node: Node) -> Node | None:
        if node.name in absorbed or not may_change(node):
            return None if node.name in absorbed else node
        arrays = builder.weights
        if (
            isinstance(node.op, Convolution)
            and not node.op.dynamic
            and ranks.get(node.inputs[0]) == 1
        ):
            node, arrays[node.name] = _as_inner_product(node, node.op, arrays[node.name])
        while len(node.outputs) == 1 and node.outputs[0] not in named:
            after, *others = graph.consumers[node.outputs[0]] or [node, node]
            if others or not may_change(after) or after.inputs[0] != node.outputs[0]:
                break
            if not (op := _with_activation(node.op, after.op)):
                last = getattr(after.op, "fused_activation_function", 0)
                if last and node.op.kind not in _FUSING:
                    break
                if not (own := scaled(node, arrays.get(node.name, {}), after)):
                    break
                op, arrays[node.name] = _with_new_bias(node.op, last), own
            absorbed.add(after.name)
            node = replace(node, op=op, outputs=after.outputs)
        return node

    folded, arrays = rewrite(graph, weights, absorbing)
    unused = {
        node.name
        for name, node in stored.items()
        if graph.consumers[name] and not folded.consumers[name] and name not in graph.outputs
    }
    return rewrite(folded, arrays, lambda _, node: None if node.name in unused else node)


def _with_new_bias(op: Any, activation: int) -> Op:
    if not isinstance(op, Operator):
        return op if isinstance(op, BatchNorm) else op.edited(bias_term=1)
    for index in op.stored:
        op = op.with_operand(index, data=b"")
    return replace(op, fused_activation_function=activation)


def _as_inner_product(node: Node, op: Convolution, weights: Weights) -> tuple[Node, Weights]:
    """ncnn takes a Convolution of a vector for an InnerProduct in float only."""
    dense = InnerProduct.of(
        **{name: x for name in InnerProduct.declared() if (x := getattr(op, name))}
    )
    return replace(node, op=dense), {**weights, "weight": weights["weight"][0, 0]}
