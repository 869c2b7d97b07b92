"""Converters of the operators that work on cells and axes, whatever their order."""

from typing import Any

import numpy as np

from jaxnn.errors import Error
from jaxnn.ops.ncnn.arithmetic import Binary, Unary
from jaxnn.ops.ncnn.reduction import Operation
from jaxnn.passes.to_ncnn.builder import Axes, arranged, natural, sizes
from jaxnn.passes.to_ncnn.step import Step, converts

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
    "FLOOR_DIV": "FLOOR_DIVIDE",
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


def _with(step: Step, *needed: int, index: int = 0) -> tuple[str, Axes]:
    """An input as it is held, but with the given axes even if they have size 1."""
    axes = step.builder.held(step.tensor(index))[1]
    axes = (*(axis for axis in needed if axis not in axes), *axes)
    return step.builder.get(step.tensor(index), axes), axes


@converts("RELU", "RELU6", "RELU_N1_TO_1", "QUANTIZE", "DEQUANTIZE", *_POINTWISE)
def pointwise(step: Step) -> None:
    x, axes = _with(step)
    if step.op.kind in _POINTWISE:
        kind, params = _POINTWISE[step.op.kind](step.op)
        x = step.builder.layer(kind, x, **params)
    step.give(x, axes)


def _result_axes(step: Step) -> Axes:
    """The order of an input that has the result's rank and all its long axes, if there is one."""
    shape = step.out_shape
    for name in step.node.inputs:
        if len(step.builder.shapes[name]) == len(shape):
            axes = step.builder.held(name)[1]
            if np.prod(arranged(shape, axes)) == np.prod(shape):
                return axes
    return natural(shape)


@converts(*_BINARY)
def binary(step: Step) -> None:
    b, axes, rank = step.builder, _result_axes(step), len(step.out_shape)
    mode = int(Binary[_BINARY[step.op.kind]])
    if not step.is_computed(1) and step.stored(1).size == 1:
        y = b.layer(
            "BinaryOp",
            step.operand(0, axes, rank),
            op_type=mode,
            with_scalar=1,
            b=step.stored(1).item(),
        )
    else:
        y = b.layer("BinaryOp", *(step.operand(i, axes, rank) for i in (0, 1)), op_type=mode)
    squared = step.op.kind == "SQUARED_DIFFERENCE"
    step.give(b.layer("UnaryOp", y, op_type=int(Unary.SQUARE)) if squared else y, axes)


@converts("PRELU")
def prelu(step: Step) -> None:
    slope, last = step.stored(1), len(step.out_shape) - 1
    if slope.size not in (1, *slope.shape[-1:]):
        raise Error("with slopes along other axes than the channels")
    axes = (last, *(axis for axis in _with(step)[1] if axis != last))
    x = step.builder.get(step.tensor(), axes)
    step.give(step.builder.layer("PReLU", x, stored={"slope": slope}, num_slope=slope.size), axes)


@converts("SOFTMAX", "LOG_SOFTMAX")
def softmax(step: Step) -> None:
    b, (x, axes) = step.builder, _with(step, last := len(step.out_shape) - 1)
    if step.op.kind == "LOG_SOFTMAX":
        along: Any = {"reduce_all": 0, "axes": (axes.index(last),), "keepdims": 1, "fixbug0": 1}
        for operation in (Operation.MAX, Operation.LOGSUMEXP):
            x = b.layer(
                "BinaryOp", x, b.layer("Reduction", x, operation=int(operation), **along), op_type=1
            )
    else:
        x = x if step.op.beta == 1 else b.layer("Dropout", x, scale=step.op.beta)
        x = b.layer("Softmax", x, axis=axes.index(last), fixbug0=1)
    step.give(x, axes)


@converts(*_REDUCTIONS)
def reduction(step: Step) -> None:
    (x, axes), rank = _with(step), len(step.shape())
    reduced, keep = set((step.stored(1).ravel() % rank).tolist()), step.op.keep_dims
    if chosen := tuple(i for i, axis in enumerate(axes) if axis in reduced):
        mode = int(Operation[_REDUCTIONS[step.op.kind]])
        x = step.builder.layer(
            "Reduction", x, operation=mode, reduce_all=0, axes=chosen, keepdims=keep, fixbug0=1
        )
    left = tuple(axis - sum(r < axis for r in reduced) for axis in axes if axis not in reduced)
    step.give(x, axes if keep else left or (-1,))


@converts("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
def reshape(step: Step) -> None:
    step.give(
        step.builder.reshaped(_in_order(step, step.tensor()), step.out_shape),
        natural(step.out_shape),
    )


def _in_order(step: Step, tensor: str) -> str:
    """A blob whose cells are in TFLite's order."""
    axes = step.builder.held(tensor)[1]
    long = [axis for axis in axes if axis >= 0 and step.builder.shapes[tensor][axis] > 1]
    return step.builder.get(tensor, axes if long == sorted(long) else tuple(sorted(axes)))


@converts("TRANSPOSE")
def transpose(step: Step) -> None:
    (x, axes), order = _with(step), (step.stored(1) % len(step.out_shape)).tolist()
    step.give(x, tuple(order.index(axis) if axis >= 0 else axis for axis in axes))


@converts("CONCATENATION")
def concatenation(step: Step) -> None:
    axes, rank = _result_axes(step), len(step.out_shape)
    axis = step.op.axis % rank
    axes = axes if axis in axes else (axis, *axes)
    parts = [step.operand(index, axes, rank) for index in range(len(step.op.operands))]
    step.give(step.builder.layer("Concat", *parts, axis=axes.index(axis)), axes)


@converts("PACK")
def pack(step: Step) -> None:
    b, shape = step.builder, step.out_shape
    axis = step.op.axis % len(shape)
    axes = natural(shape) if axis in natural(shape) else tuple(range(len(shape)))
    one = sizes(arranged((*shape[:axis], 1, *shape[axis + 1 :]), axes))
    tensors = map(step.tensor, range(len(step.op.operands)))
    parts = [b.layer("Reshape", _in_order(step, tensor), **one) for tensor in tensors]
    step.give(b.layer("Concat", *parts, axis=axes.index(axis)), axes)


@converts("SPLIT", "SPLIT_V", "UNPACK")
def split(step: Step) -> None:
    b, kind, index = step.builder, step.op.kind, int(step.op.kind == "SPLIT")
    given = step.op.axis if kind == "UNPACK" else step.stored(0 if index else 2).item()
    x, axes = _with(step, axis := given % len(step.shape(index)), index=index)
    cells = tuple(1 if kind == "UNPACK" else b.shapes[name][axis] for name in step.node.outputs)
    for name, part in zip(
        step.node.outputs, b.layers("Slice", [x], len(cells), slices=cells, axis=axes.index(axis))
    ):
        # An unpacked axis stays in the blob, as one of size 1.
        b.hold(name, part, _without(axes, [axis]) if kind == "UNPACK" else axes)


def _without(axes: Axes, gone: list[int]) -> Axes:
    lowest = min(*axes, 0)
    return tuple(
        lowest - 1 - gone.index(a) if a in gone else a - sum(g < a for g in gone) for a in axes
    )


@converts("SLICE", "STRIDED_SLICE")
def crop(step: Step) -> None:
    shape, operands = step.shape(), [step.stored(i) for i in range(1, len(step.op.operands))]
    if step.op.kind == "SLICE":
        index = [slice(first, first + n) for first, n in zip(operands[0].tolist(), step.out_shape)]
    else:
        index = list(step.op.index(*operands))
    if any(
        item is None or item is ... or getattr(item, "step", 1) not in (1, None) for item in index
    ):
        raise Error("with steps or new axes")
    ranges = [range(n)[item] for n, item in zip(shape, index + [slice(None)] * len(shape))]
    x, axes = _with(step)
    bounds = [(r, r + 1) if isinstance(r, int) else (r.start, r.stop) for r in ranges]
    starts, ends = zip(*(bounds[axis] if axis >= 0 else (0, 1) for axis in axes))
    y = step.builder.layer("Crop", x, starts=starts, ends=ends, axes=tuple(range(len(axes))))
    step.give(y, _without(axes, [axis for axis, r in enumerate(ranges) if isinstance(r, int)]))


@converts("PAD", "PADV2", "MIRROR_PAD")
def pad(step: Step) -> None:
    widths, value = step.stored(1).tolist(), step.stored(2)
    x, axes = _with(step, *(axis for axis, pair in enumerate(widths) if any(pair)))
    sides = [n for axis in axes for n in (widths[axis] if axis >= 0 else (0, 0))]
    if any(sides[:-6]) or (step.op.kind == "MIRROR_PAD" and step.op.mode):
        raise Error("along four axes, or symmetric")
    params: Any = dict(zip(["right", "left", "bottom", "top", "behind", "front"], sides[::-1]))
    params |= (
        {"type": 2}
        if step.op.kind == "MIRROR_PAD"
        else {"value": 0.0 if value is None else value.item()}
    )
    step.give(step.builder.layer("Padding", x, **params), axes)
