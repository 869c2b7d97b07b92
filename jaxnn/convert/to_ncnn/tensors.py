"""Converters of the operators that work on elements and axes, whatever their order."""

from typing import Any

import numpy as np

from jaxnn.convert.to_ncnn.builder import natural
from jaxnn.convert.to_ncnn.source import Conversion, converts
from jaxnn.convert.tracing.expressions import Axes, arranged
from jaxnn.errors import Error
from jaxnn.formats.ncnn.emitter.layers import sizes
from jaxnn.ops.ncnn.arithmetic import Binary, Unary
from jaxnn.ops.ncnn.reduction import Operation

_UNARY = "ABS NEG FLOOR CEIL ROUND SQUARE SQRT RSQRT EXP LOG SIN COS"
_POINTWISE: dict[str, Any] = {
    **{kind: lambda op: ("UnaryOp", {"op_type": int(Unary[op.kind])}) for kind in _UNARY.split()},
    "LOGISTIC": lambda _: ("Sigmoid", {}),
    "TANH": lambda _: ("TanH", {}),
    "ELU": lambda _: ("ELU", {"alpha": 1.0}),
    "GELU": lambda op: ("GELU", {"fast_gelu": op.approximate}),
    "LEAKY_RELU": lambda op: ("ReLU", {"slope": op.alpha}),
    "HARD_SWISH": lambda _: ("HardSwish", {"alpha": 1 / 6, "beta": 0.5}),
}
_BINARY = {
    "MAXIMUM": "MAX",
    "MINIMUM": "MIN",
    "SQUARED_DIFFERENCE": "SUB",
}
_BINARY |= {kind: kind for kind in ("ADD", "SUB", "MUL", "DIV", "POW")}
_REDUCTIONS = {
    "SUM": "SUM",
    "MEAN": "MEAN",
    "REDUCE_MAX": "MAX",
    "REDUCE_MIN": "MIN",
    "REDUCE_PROD": "PROD",
}


def _with(source: Conversion, *needed: int, index: int = 0) -> tuple[str, Axes]:
    """An input as it is held, but with the given axes even if they have size 1."""
    axes = source.builder.held(source.tensor(index))[1]
    axes = (*(axis for axis in needed if axis not in axes), *axes)
    return source.builder.get(source.tensor(index), axes), axes


@converts("RELU", "RELU6", "RELU_N1_TO_1", "QUANTIZE", "DEQUANTIZE", *_POINTWISE)
def pointwise(source: Conversion) -> None:
    x, axes = _with(source)
    if source.op.kind in _POINTWISE:
        kind, params = _POINTWISE[source.op.kind](source.op)
        x = source.builder.layer(kind, x, **params)
    source.give(x, axes)


def _result_axes(source: Conversion) -> Axes:
    """The order of an input that has the result's rank and all its long axes, if there is one."""
    shape = source.out_shape
    for name in source.node.inputs:
        if len(source.builder.shapes[name]) == len(shape):
            axes = source.builder.held(name)[1]
            if np.prod(arranged(shape, axes)) == np.prod(shape):
                return axes
    return natural(shape)


@converts(*_BINARY)
def binary(source: Conversion) -> None:
    b, axes, rank = source.builder, _result_axes(source), len(source.out_shape)
    mode = int(Binary[_BINARY[source.op.kind]])
    if not source.is_computed(1) and source.stored(1).size == 1:
        y = b.layer(
            "BinaryOp",
            source.operand(0, axes, rank),
            op_type=mode,
            with_scalar=1,
            b=source.stored(1).item(),
        )
    else:
        y = b.layer("BinaryOp", *(source.operand(i, axes, rank) for i in (0, 1)), op_type=mode)
    squared = source.op.kind == "SQUARED_DIFFERENCE"
    source.give(b.layer("UnaryOp", y, op_type=int(Unary.SQUARE)) if squared else y, axes)


@converts("FLOOR_DIV")
def floor_divide(source: Conversion) -> None:
    """By older operations than ncnn's own. It divides approximately, so the quotient is checked."""
    b, axes, rank = source.builder, _result_axes(source), len(source.out_shape)
    x, y = (source.operand(index, axes, rank) for index in (0, 1))

    def combined(mode: Binary, *blobs: str) -> str:
        return b.layer("BinaryOp", *blobs, op_type=mode)

    nearest = b.layer("UnaryOp", combined(Binary.DIV, x, y), op_type=Unary.ROUND)
    excess = combined(Binary.DIV, combined(Binary.SUB, combined(Binary.MUL, nearest, y), x), y)
    source.give(combined(Binary.SUB, nearest, b.layer("UnaryOp", excess, op_type=Unary.CEIL)), axes)


@converts("PRELU")
def prelu(source: Conversion) -> None:
    slope, last = source.stored(1), len(source.out_shape) - 1
    if slope.size not in (1, *slope.shape[-1:]):
        raise Error("with slopes along other axes than the channels")
    axes = (last, *(axis for axis in _with(source)[1] if axis != last))
    x = source.builder.get(source.tensor(), axes)
    source.give(
        source.builder.layer("PReLU", x, stored={"slope": slope}, num_slope=slope.size), axes
    )


@converts("SOFTMAX", "LOG_SOFTMAX")
def softmax(source: Conversion) -> None:
    b, (x, axes) = source.builder, _with(source, last := len(source.out_shape) - 1)
    if source.op.kind == "LOG_SOFTMAX":
        along: Any = {"reduce_all": 0, "axes": (axes.index(last),), "keepdims": 1, "fixbug0": 1}
        for operation in (Operation.MAX, Operation.LOGSUMEXP):
            x = b.layer(
                "BinaryOp", x, b.layer("Reduction", x, operation=int(operation), **along), op_type=1
            )
    else:
        x = x if source.op.beta == 1 else b.layer("Dropout", x, scale=source.op.beta)
        x = b.layer("Softmax", x, axis=axes.index(last), fixbug0=1)
    source.give(x, axes)


@converts(*_REDUCTIONS)
def reduction(source: Conversion) -> None:
    (x, axes), rank = _with(source), len(source.shape())
    reduced, keep = set((source.stored(1).ravel() % rank).tolist()), source.op.keep_dims
    if chosen := tuple(i for i, axis in enumerate(axes) if axis in reduced):
        mode = int(Operation[_REDUCTIONS[source.op.kind]])
        x = source.builder.layer(
            "Reduction", x, operation=mode, reduce_all=0, axes=chosen, keepdims=keep, fixbug0=1
        )
    left = tuple(axis - sum(r < axis for r in reduced) for axis in axes if axis not in reduced)
    source.give(x, axes if keep else left or (-1,))


@converts("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
def reshape(source: Conversion) -> None:
    source.give(
        source.builder.reshaped(_in_order(source, source.tensor()), source.out_shape),
        natural(source.out_shape),
    )


def _in_order(source: Conversion, tensor: str) -> str:
    """A blob whose elements are in TFLite's order."""
    axes = source.builder.held(tensor)[1]
    long = [axis for axis in axes if axis >= 0 and source.builder.shapes[tensor][axis] > 1]
    return source.builder.get(tensor, axes if long == sorted(long) else tuple(sorted(axes)))


@converts("TRANSPOSE")
def transpose(source: Conversion) -> None:
    (x, axes), order = _with(source), (source.stored(1) % len(source.out_shape)).tolist()
    source.give(x, tuple(order.index(axis) if axis >= 0 else axis for axis in axes))


@converts("CONCATENATION")
def concatenation(source: Conversion) -> None:
    axes, rank = _result_axes(source), len(source.out_shape)
    axis = source.op.axis % rank
    axes = axes if axis in axes else (axis, *axes)
    parts = [source.operand(index, axes, rank) for index in range(len(source.op.operands))]
    source.give(source.builder.layer("Concat", *parts, axis=axes.index(axis)), axes)


@converts("PACK")
def pack(source: Conversion) -> None:
    b, shape = source.builder, source.out_shape
    axis = source.op.axis % len(shape)
    axes = natural(shape) if axis in natural(shape) else tuple(range(len(shape)))
    one = sizes(arranged((*shape[:axis], 1, *shape[axis + 1 :]), axes))
    tensors = map(source.tensor, range(len(source.op.operands)))
    parts = [b.layer("Reshape", _in_order(source, tensor), **one) for tensor in tensors]
    source.give(b.layer("Concat", *parts, axis=axes.index(axis)), axes)


@converts("SPLIT", "SPLIT_V", "UNPACK")
def split(source: Conversion) -> None:
    b, kind, index = source.builder, source.op.kind, int(source.op.kind == "SPLIT")
    given = source.op.axis if kind == "UNPACK" else source.stored(0 if index else 2).item()
    x, axes = _with(source, axis := given % len(source.shape(index)), index=index)
    elements = tuple(
        1 if kind == "UNPACK" else b.shapes[name][axis] for name in source.node.outputs
    )
    for name, part in zip(
        source.node.outputs,
        b.layers("Slice", [x], len(elements), slices=elements, axis=axes.index(axis)),
    ):
        # An unpacked axis stays in the blob, as one of size 1.
        b.hold(name, part, _without(axes, [axis]) if kind == "UNPACK" else axes)


@converts("GATHER")
def gather(source: Conversion) -> None:
    """A new order along one axis, as from RGB to BGR."""
    b, indices, axis = source.builder, source.stored(1), source.op.axis % len(source.shape())
    if indices.ndim != 1 or sorted(indices.tolist()) != list(range(source.shape()[axis])):
        raise Error("that does more than reorder an axis")
    (x, axes), count = _with(source, axis), len(indices)
    parts = b.layers("Slice", [x], count, slices=(1,) * count, axis=axes.index(axis))
    source.give(b.layer("Concat", *(parts[i] for i in indices), axis=axes.index(axis)), axes)


def _without(axes: Axes, gone: list[int]) -> Axes:
    lowest = min(*axes, 0)
    return tuple(
        lowest - 1 - gone.index(a) if a in gone else a - sum(g < a for g in gone) for a in axes
    )


@converts("SLICE", "STRIDED_SLICE")
def crop(source: Conversion) -> None:
    shape, operands = source.shape(), [source.stored(i) for i in range(1, len(source.op.operands))]
    if source.op.kind == "SLICE":
        index = [
            slice(first, first + n) for first, n in zip(operands[0].tolist(), source.out_shape)
        ]
    else:
        index = list(source.op.index(*operands))
    if any(
        item is None or item is ... or getattr(item, "step", 1) not in (1, None) for item in index
    ):
        raise Error("with steps or new axes")
    ranges = [range(n)[item] for n, item in zip(shape, index + [slice(None)] * len(shape))]
    x, axes = _with(source)
    bounds = [(r, r + 1) if isinstance(r, int) else (r.start, r.stop) for r in ranges]
    starts, ends = zip(*(bounds[axis] if axis >= 0 else (0, 1) for axis in axes))
    y = source.builder.layer("Crop", x, starts=starts, ends=ends, axes=tuple(range(len(axes))))
    source.give(y, _without(axes, [axis for axis, r in enumerate(ranges) if isinstance(r, int)]))


@converts("PAD", "PADV2", "MIRROR_PAD")
def pad(source: Conversion) -> None:
    widths, value = source.stored(1).tolist(), source.stored(2)
    x, axes = _with(source, *(axis for axis, pair in enumerate(widths) if any(pair)))
    sides = [n for axis in axes for n in (widths[axis] if axis >= 0 else (0, 0))]
    if any(sides[:-6]) or (source.op.kind == "MIRROR_PAD" and source.op.mode):
        raise Error("along four axes, or symmetric")
    params: Any = dict(zip(["right", "left", "bottom", "top", "behind", "front"], sides[::-1]))
    params |= (
        {"type": 2}
        if source.op.kind == "MIRROR_PAD"
        else {"value": 0.0 if value is None else value.item()}
    )
    source.give(source.builder.layer("Padding", x, **params), axes)
