"""Which ops can be a head, and how the others follow one that has a new size.

A rule of `follow` gets the change of each input, and their old numbers of channels where those are
known. It gives the op for the new sizes, and the change of each output.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxnn.core import Op, rules
from jaxnn.errors import Error, require
from jaxnn.ops.ncnn import Layer, activation, convolution, detection, linear, normalization
from jaxnn.ops.ncnn.declaration import UNSET
from jaxnn.ops.ncnn.reshaping import Reshape
from jaxnn.ops.ncnn.slicing import Concat, Slice
from jaxnn.ops.tflite import Operator
from jaxnn.ops.tflite.convolution import CONV_3D, DEPTHWISE_CONV_2D
from jaxnn.ops.tflite.linear import Filter
from jaxnn.ops.tflite.shaping import RESHAPE, SHAPE

Resizing = tuple[tuple[int, int], ...]
"""How a new head changes a blob: old and new sizes, the head's first and the blob's own last."""
Changes = Sequence[Resizing]
Followed = tuple[Op, Changes]
_STUCK = "has weights whose size cannot follow a new head"

features = rules(
    lambda _: 0,
    {
        activation.Projection: lambda op: op.num_output,
        convolution.Filter: lambda op: op.num_output if op.groups == 1 and not op.dynamic else 0,
        linear.Gemm: lambda op: op.constantN if op.constantB else 0,
        Filter: lambda op: op.ins[1].shape[-1] if 1 in op.stored else 0,
        DEPTHWISE_CONV_2D | CONV_3D: lambda _: 0,
    },
)
"""For an op that can be a head, its number of outputs. Otherwise 0."""


def _projection_with(op: activation.Projection, count: int) -> Op:
    return op.edited(
        num_output=count, weight_data_size=op.weight_data_size // op.num_output * count
    )


def _filter_with(op: Filter, count: int) -> Op:
    # The old head's range suits weights that are trained on the same features.
    x, kernel, bias = op.parts(op.operands)
    repeats = count if len(kernel.scales) > 1 else 1
    scales, zeros = (tuple(sorted(v)[-1:]) * repeats for v in (kernel.scales, kernel.zero_points))
    op = op.with_operand(
        1, shape=(count, *kernel.shape[1:]), scales=scales, zero_points=zeros, data=b""
    )
    if bias:
        scales = tuple(float(x.scale * np.float32(s)) for s in scales) if bias.quantized else ()
        zeros, data = (0,) * len(scales), bytes(count * bias.bits // 8 if scales else 0)
        op = op.with_operand(
            op.roles[2], shape=(count,), scales=scales, zero_points=zeros, data=data
        )
    return replace(op, results=(replace(op.out, shape=(*op.out.shape[:-1], count)),))


with_features = rules(
    _projection_with,
    {linear.Gemm: lambda op, count: op.edited(constantN=count), Filter: _filter_with},
)


def _first(changes: Changes) -> Resizing:
    return next(filter(None, changes))


def _carrier(sizes: Mapping[Any, int], change: Resizing) -> tuple[Any, int] | None:
    """The axis that holds a head's outputs, and its new size.

    It is the old size itself, or else its largest factor that scales to a whole number, as when
    255 becomes 3 x 85, or else a multiple.
    """
    old, new = change[-1]
    scalable = {axis: n for axis, n in sizes.items() if n > 0 and n * new % old == 0}
    factors = [axis for axis, n in scalable.items() if old % n == 0]
    multiples = [axis for axis, n in scalable.items() if n % old == 0]
    if not factors + multiples:
        return None
    axis = max(reversed(factors), key=sizes.__getitem__) if factors else multiples[0]
    return axis, sizes[axis] * new // old


def _layer(op: Layer, changes: Changes, _: Any) -> Followed:
    require(not any(op.weights()), _STUCK)
    return op.edited(), [_first(changes)] * op.num_outputs


def _per_channel(count: str, op: Layer, changes: Changes, _: Any) -> Followed:
    old, new = _first(changes)[-1]
    return op.edited(**{count: new} if getattr(op, count) == old else {}), changes[:1]


def _projection(op: activation.Projection, changes: Changes, _: Any) -> Followed:
    if not features(op):
        return _layer(op, changes, _)
    old, new = changes[0][-1]
    return op.edited(weight_data_size=op.weight_data_size * new // old), ()


def _reshape(op: Reshape, changes: Changes, _: Any) -> Followed:
    if not (change := changes[0]):
        return op.edited(), ()
    literals = op.shape_expr.split(",")
    sizes = {str(i): int(x) for i, x in enumerate(literals) if x.isascii() and x.isdigit()}
    sizes = sizes if op.shape_expr else {axis: getattr(op, axis) for axis in "whdc"}
    if not (found := _carrier(sizes, change)):
        return op.edited(), [change]  # A size of -1 or 0 follows by itself.
    axis, new = found
    if op.shape_expr:
        literals[int(axis)] = str(new)
    layer = op.edited(**{"shape_expr": ",".join(literals)} if op.shape_expr else {axis: new})
    return layer, [(*change, (sizes[axis], new))]


def _concat(op: Concat, changes: Changes, widths: Sequence[int | None]) -> Followed:
    if op.axis != 0 or not all(widths):
        return op.edited(), [_first(changes)]
    total = sum(filter(None, widths))
    growth = sum(new - old for *_, (old, new) in filter(None, changes))
    return op.edited(), [(*_first(changes), (total, total + growth))]


def _slice(op: Slice, changes: Changes, _: Any) -> Followed:
    old, new = changes[0][-1]
    parts = [end - start for start, end in itertools.pairwise(op.edges(old))]
    joined = [part for part in parts if part in dict(changes[0])]
    if op.edges(old)[-1] != old or min(parts) < 1 or not (joined or op.axis == 0):
        return _layer(op, changes, _)  # It splits another axis.
    # The part that a Concat put there grows, or else the largest, as the classes usually are.
    index = parts.index(joined[0] if joined else max(parts))
    change = ((parts[index], parts[index] + new - old),)
    parts[index] += new - old
    require(parts[index] > 0, f"cannot split the new head's {new} outputs")
    inner = tuple(itertools.accumulate(parts[:-1]))
    layer = op.edited(indices=inner) if op.indices else op.edited(slices=tuple(parts))
    return layer, [change if i == index else () for i in range(len(parts))]


def _ssd(op: detection.DetectionOutput, changes: Changes, _: Any) -> Followed:
    if not changes[1] or op.num_class == UNSET:
        return op.edited(), ()
    old, new = changes[1][-1]
    return op.edited(num_class=op.num_class * new // old), ()


def _yolo(op: detection.YoloDetectionOutput, changes: Changes, _: Any) -> Followed:
    size, *others = {change[-1][1] if change else 0 for change in changes}
    if others or size % op.num_box or size // op.num_box < 6:
        raise Error(f"needs {op.num_box} x (5 + classes) outputs from every one of its heads")
    return op.edited(num_class=size // op.num_box - 5), ()


def _operator(op: Operator, changes: Changes, _: Any) -> Followed:
    old, new = _first(changes)[-1]
    for index in op.stored:
        if (tensor := op.ins[index]).shape[-1:] == (old,):
            op = op.with_operand(index, shape=(*tensor.shape[:-1], new), data=b"")
    return op, [_first(changes)] * op.num_outputs


def _filter(op: Filter, changes: Changes, _: Any) -> Followed:
    require(features(op), _STUCK)
    (old, new), (*outer, inputs) = changes[0][-1], op.parts(op.operands)[1].shape
    return op.with_operand(1, shape=(*outer, inputs * new // old), data=b""), ()


def _reshape_operator(op: RESHAPE, changes: Changes, _: Any) -> Followed:
    if not (change := changes[0]) or (op.shape_is_operand and not op.ins[1].data):
        return op, [change]
    shape = op.ins[1].values.tolist() if op.shape_is_operand else list(op.new_shape)
    if not (found := _carrier(dict(enumerate(shape)), change)):
        return op, [change]
    axis, new = found
    change, shape[axis] = (*change, (shape[axis], new)), new
    if op.shape_is_operand:
        op = op.with_operand(1, data=np.array(shape, op.ins[1].dtype).tobytes())
    return replace(op, new_shape=tuple(shape)), [change]


follow = rules(
    _layer,
    {
        activation.PReLU: partial(_per_channel, "num_slope"),
        normalization.Scale | normalization.Normalize: partial(_per_channel, "scale_data_size"),
        normalization.Bias: partial(_per_channel, "bias_data_size"),
        normalization.BatchNorm | normalization.InstanceNorm: partial(_per_channel, "channels"),
        normalization.RMSNorm: partial(_per_channel, "affine_size"),
        activation.Projection: _projection,
        Reshape: _reshape,
        Concat: _concat,
        Slice: _slice,
        detection.DetectionOutput: _ssd,
        detection.YoloDetectionOutput: _yolo,
        Operator: _operator,
        Filter: _filter,
        RESHAPE: _reshape_operator,
        SHAPE: lambda op, *_: (op, ()),
    },
)
