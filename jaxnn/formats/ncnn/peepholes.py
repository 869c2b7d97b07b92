"""What `optimize` knows of ncnn alone: which layers are idle, and which have simpler ones."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxnn.core import Builder, Node, Op, Peepholes, rules
from jaxnn.ops.ncnn import Layer, mat
from jaxnn.ops.ncnn.activation import Pointwise, PReLU, ReLU
from jaxnn.ops.ncnn.arithmetic import Binary, BinaryOp, Combination, Dropout, Eltwise
from jaxnn.ops.ncnn.basic import Cast, MemoryData, Noop, Split
from jaxnn.ops.ncnn.convolution import Convolution, ConvolutionDepthWise
from jaxnn.ops.ncnn.declaration import UNSET
from jaxnn.ops.ncnn.linear import InnerProduct
from jaxnn.ops.ncnn.normalization import BatchNorm, Bias, Scale
from jaxnn.ops.ncnn.pooling import Method, Pooling, Pooling1D
from jaxnn.ops.ncnn.reduction import Operation, Reduction, Softmax
from jaxnn.ops.ncnn.resampling import Interp
from jaxnn.ops.ncnn.reshaping import NO_BATCH_AXIS, Flatten, Permute, Reshape, ShuffleChannel
from jaxnn.ops.ncnn.slicing import Border, Concat, Crop, Padding, Slice
from jaxnn.ops.ncnn.spatial import Spatial
from jaxnn.passes.optimize.context import Context

_SWAPPED = {"SUB": "RSUB", "DIV": "RDIV", "POW": "RPOW"}
_SWAPPED |= {new: old for old, new in _SWAPPED.items()} | {
    x: x for x in ("ADD", "MUL", "MAX", "MIN")
}
_NEUTRAL = {"ADD": 0, "SUB": 0, "MUL": 1, "DIV": 1}


def _sizes(op: Reshape) -> list[int]:
    """Outermost first. It is empty for an expression, and where the batch axis takes part."""
    if op.shape_expr or {op.input_batch_axis, op.output_batch_axis} != {NO_BATCH_AXIS}:
        return []
    return op.target([])


_RANKS: dict[Any, Any] = {
    Pointwise | Concat: lambda _, *ranks: None if None in ranks else max(ranks),
    Split | Noop | Slice | Crop | Padding | Permute | ShuffleChannel: lambda _, x, *__: x,
    BatchNorm | Scale | Bias | Softmax: lambda _, x, *__: x,
    Spatial: lambda op, *_: op.rank + 1,
    Pooling1D: lambda op, _: 1 if op.global_pooling else op.rank + 1,
    Convolution: lambda op, x, *_: x if op.window == (1, 1) and x in (None, 1) else 3,
    InnerProduct: lambda _, x: None if x in (None, 2) else 1,
    Interp: lambda _, x, *__: x if x in (None, 2) else 3,
    Reduction: lambda op, x: x if op.keepdims else None,
    Flatten: lambda *_: 1,
    Reshape: lambda op, *_: len(_sizes(op)) or None,
    MemoryData: lambda op: len(op.shape),
}


def _is_idle_pooling(op: Pooling1D, rank: int | None) -> bool:
    is_window = not (op.global_pooling or op.adaptive_pooling) and rank in (None, op.rank + 1)
    return is_window and {*op.window, *op.stride} == {1} and not np.any(op.pads)


def _margins(op: Padding) -> tuple[int, ...]:
    return op.top, op.bottom, op.left, op.right


_IDLE: dict[Any, Any] = {
    Split | Noop | Concat: lambda _, node, __: len(node.inputs) == 1 and bool(node.outputs),
    Dropout: lambda op, *_: op.scale == 1,
    Cast: lambda op, *_: op.type_from == op.type_to,
    Permute: lambda op, *_: op.order_type == 0,
    Padding: lambda op, *_: not any((*_margins(op), op.front, op.behind)),
    BinaryOp: lambda op, *_: op.with_scalar and _NEUTRAL.get(op.op_type.name) == op.b,
    Pooling1D: lambda op, node, known: _is_idle_pooling(op, known.ranks.get(node.inputs[0])),
    Flatten: lambda _, node, known: known.ranks.get(node.inputs[0]) == 1,
    Reshape: lambda op, node, known: len(_sizes(op)) == known.ranks.get(node.inputs[0]) == 1,
}


def _as(node: Node, op: Op, *inputs: str) -> Node:
    return replace(node, op=op, inputs=inputs, origin=None)


def _constant(known: Context, blob: str) -> np.ndarray | None:
    node = known.source(blob, MemoryData)
    return known.weights(node).get("data") if node else None


def _of_constants(op: Layer, node: Node, known: Context) -> Node | None:
    inputs: list[Any] = [_constant(known, name) for name in node.inputs]
    if not inputs or any(x is None for x in inputs) or any(op.weights()) or isinstance(op, Split):
        return None
    if len(node.outputs) != 1 or (y := known.evaluated(node, inputs)) is None or y.dtype != "f4":
        return None
    known.builder.weights[node.name] = {"data": y}
    return _as(node, MemoryData.of(**dict(zip(mat.axes(y.ndim), y.shape))))


def _binary(op: BinaryOp, node: Node, known: Context) -> Node | None:
    if op.with_scalar:
        return None
    x, y = node.inputs
    if _constant(known, x) is not None and op.op_type.name in _SWAPPED:
        swapped = op.edited(op_type=Binary[_SWAPPED[op.op_type.name]])
        return _as(node, swapped, y, x) if _constant(known, y) is None else None
    if (value := _constant(known, y)) is not None and value.size == 1:
        if value.ndim <= known.ranks.get(x, 1):
            return _as(node, op.edited(with_scalar=1, b=value.item()), x)
        return None
    return _of_vector(node, known) or _weighted_sum(op, node, known)


def _of_vector(node: Node, known: Context) -> Node | None:
    """ncnn spreads a vector over the channels itself, so it need not be made `(c, 1, 1)`."""
    for own, other in (node.inputs, node.inputs[::-1]):
        before = known.source(own, Reshape)
        if before and _sizes(before.op)[1:] == [1, 1] and known.ranks.get(before.inputs[0]) == 1:
            # A single channel would make ncnn try the vector on the columns instead.
            has_channels = known.shapes.get(other, (0,))[0] != 1
            if known.ranks.get(other) == 3 and has_channels and _shares_channels(own, other, known):
                return node.renamed({own: before.inputs[0]})
    return None


def _shares_channels(vector: str, other: str, known: Context) -> bool:
    """Whether the shapes say so, or the vector is computed from a pooling of the other blob."""
    if other in known.shapes:
        return True
    while (node := known.producers.get(vector)) and len(node.inputs) == 1:
        vector = node.inputs[0]
        if vector == other:
            return True
    return False


def _weighted_sum(op: BinaryOp, node: Node, known: Context) -> Node | None:
    """Eltwise does not broadcast, so the shapes must be known to be equal."""
    x, y = map(known.shapes.get, node.inputs)
    if op.op_type is not Binary.ADD or x is None or x != y:
        return None
    terms = []
    for name in node.inputs:
        before = known.source(name, BinaryOp)
        is_scaled = before and before.op.with_scalar and before.op.op_type is Binary.MUL
        terms.append((before.inputs[0], before.op.b) if is_scaled else (name, 1.0))
    inputs, factors = zip(*terms)
    if inputs == node.inputs:
        return None
    return _as(node, Eltwise.of(op_type=Combination.SUM, coeffs=factors), *inputs)


def _padded(op: Any, node: Node, known: Context) -> Node | None:
    if op.dynamic or not (before := known.source(node.inputs[0], Padding)):
        return None
    pad = before.op
    is_plain = pad.type is Border.CONSTANT and not (pad.front or pad.behind or any(pad.weights()))
    agrees = op.pad_values == {0} or op.pad_value == pad.value
    if not (is_plain and agrees) or min(*op.pad_values, *_margins(pad)) < 0:
        return None
    names = "pad_top", "pad_bottom", "pad_left", "pad_right"
    sums = {name: getattr(op, name) + more for name, more in zip(names, _margins(pad))}
    return replace(node, op=op.edited(**sums, pad_value=pad.value), inputs=before.inputs)


def _permute(op: Permute, node: Node, known: Context) -> Node | None:
    before, count = known.source(node.inputs[0], Permute), known.ranks.get(node.inputs[0], 0)
    orders = list(itertools.permutations(range(count)))
    if not before or count < 2 or max(op.order_type, before.op.order_type) >= len(orders):
        return None
    both = tuple(orders[before.op.order_type][axis] for axis in orders[op.order_type])
    return replace(node, op=op.edited(order_type=orders.index(both)), inputs=before.inputs)


def _reshape(op: Reshape, node: Node, known: Context) -> Node | None:
    before = known.source(node.inputs[0], Reshape | Flatten)
    if not before or not (sizes := _sizes(op)) or 0 in sizes or UNSET in sizes:
        return None
    is_plain = isinstance(before.op, Flatten) or _sizes(before.op)
    return replace(node, inputs=before.inputs[:1]) if is_plain else None


def _is_mean(op: Reduction) -> bool:
    return op.operation is Operation.MEAN and op.coeff == 1 and not (op.reduce_all or op.keepdims)


def _mean(op: Reduction, node: Node, known: Context) -> Node | None:
    """A mean over the rows and the columns, at once or in turn, is ncnn's faster global pooling."""
    source, axes = node.inputs[0], {axis % 3 for axis in op.axes}
    before = known.source(source, Reduction)
    if before and _is_mean(before.op) and op.axes in [(1,), (-1,)]:
        is_spatial = before.op.axes in [(1,), (2,), (-1,), (-2,)]
        source, axes = before.inputs[0], {1, 2} if is_spatial else set()
    if not _is_mean(op) or axes != {1, 2} or known.ranks.get(source) != 3:
        return None
    return _as(node, Pooling.of(pooling_type=Method.AVERAGE, global_pooling=1), source)


def _one_slope(op: PReLU, node: Node, known: Context) -> Node | None:
    if op.num_slope != 1:
        return None
    slope = known.weights(node)["slope"].item()
    del known.builder.weights[node.name]
    return _as(node, ReLU.of(slope=slope), *node.inputs)


def as_inner_product(builder: Builder, node: Node, ranks: Mapping[str, int]) -> Node:
    """ncnn takes a Convolution of a vector for an InnerProduct in float only."""
    op = node.op
    if not isinstance(op, Convolution) or op.dynamic or ranks.get(node.inputs[0]) != 1:
        return node
    own = builder.weights[node.name]
    builder.weights[node.name] = {**own, "weight": own["weight"][0, 0]}
    values = {name: x for name in InnerProduct.declared() if (x := getattr(op, name))}
    return replace(node, op=InnerProduct.of(**values))


_SIMPLER: dict[Any, Any] = {
    BinaryOp: _binary,
    ConvolutionDepthWise: _padded,
    Convolution: lambda op, node, known: (
        _padded(op, node, known) or as_inner_product(known.builder, node, known.ranks)
    ),
    Permute: _permute,
    Reshape: _reshape,
    Reduction: _mean,
    PReLU: _one_slope,
}
PEEPHOLES = Peepholes(
    is_idle=rules(lambda *_: False, _IDLE),
    simpler=(rules(lambda *_: None, {Layer: _of_constants}), rules(lambda *_: None, _SIMPLER)),
    rank=rules(lambda *_: None, _RANKS),
    in_float32=lambda node, _: replace(node, origin=None),
)
