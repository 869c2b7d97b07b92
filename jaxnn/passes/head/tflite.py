"""How TFLite's operators take a new number of outputs, or follow one that has."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxnn.core import Op
from jaxnn.errors import require
from jaxnn.ops.tflite import Operator
from jaxnn.ops.tflite.detection import TFLite_Detection_PostProcess
from jaxnn.ops.tflite.indexing import SLICE, STRIDED_SLICE
from jaxnn.ops.tflite.linear import Filter
from jaxnn.ops.tflite.shaping import CONCATENATION, RESHAPE, SHAPE, SPLIT_V
from jaxnn.passes.head.sizes import (
    STUCK,
    Changes,
    Followed,
    Resizing,
    carrier,
    features,
    first,
    part_of,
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


def _operator(op: Operator, changes: Changes, _: Any) -> Followed:
    old, new = first(changes)[-1]
    for index in op.stored:
        if (tensor := op.ins[index]).shape[-1:] == (old,):
            op = op.with_operand(index, shape=(*tensor.shape[:-1], new), data=b"")
    return op, [first(changes)] * op.num_outputs


def _filter(op: Filter, changes: Changes, _: Any) -> Followed:
    require(features(op), STUCK)
    (old, new), (*outer, inputs) = changes[0][-1], op.parts(op.operands)[1].shape
    return op.with_operand(1, shape=(*outer, inputs * new // old), data=b""), ()


def _reshape_operator(op: RESHAPE, changes: Changes, _: Any) -> Followed:
    if not (change := changes[0]) or (op.shape_is_operand and not op.ins[1].data):
        return op, [change]
    shape = op.ins[1].values.tolist() if op.shape_is_operand else list(op.new_shape)
    if not (found := carrier(dict(enumerate(shape)), change)):
        return op, [change]
    axis, new = found
    change, shape[axis] = (*change, (shape[axis], new)), new
    if op.shape_is_operand:
        op = _with_sizes(op, 1, shape)
    return replace(op, new_shape=tuple(shape)), [change]


def _with_sizes(op: Any, index: int, sizes: Sequence[int]) -> Any:
    return op.with_operand(index, data=np.array(sizes, op.ins[index].dtype).tobytes())


def _concatenation(op: CONCATENATION, changes: Changes, _: Any) -> Followed:
    changed = [(x.shape, change[-1]) for x, change in zip(op.computed, changes) if change]
    if not op.out.shape or any(not shape or shape[op.axis] != old for shape, (old, _) in changed):
        return _operator(op, changes, _)  # It joins along another axis.
    total, growth = op.out.shape[op.axis], sum(new - old for _, (old, new) in changed)
    return op, [(*first(changes), (total, total + growth))]


def _changed_axis(op: Operator, changes: Changes) -> int | None:
    """For an operator that takes parts of its first operand, at places that are stored."""
    axes = [axis for axis, n in enumerate(op.ins[0].shape) if n == first(changes)[-1][0]]
    return axes[-1] if axes and len(op.computed) == 1 else None


def _strided_slice(op: STRIDED_SLICE, changes: Changes, _: Any) -> Followed:
    axis = _changed_axis(op, changes)
    if axis is None or op.ellipsis_mask or op.new_axis_mask or op.offset:
        return _operator(op, changes, _)
    begins, ends, strides = (x.values for x in op.ins[1:])
    part = (*op.index(begins, ends, strides), *[slice(None)] * axis, slice(None))[axis]
    if not isinstance(part, slice):
        return op, ()
    old, new = changes[0][-1]
    change = part_of(changes[0], part.start or 0, old if part.stop is None else min(part.stop, old))
    if change and part.stop is not None:
        op = _with_sizes(op, 2, [new if i == axis else end for i, end in enumerate(ends)])
    return op, [change]


def _slice_operator(op: SLICE, changes: Changes, _: Any) -> Followed:
    if (axis := _changed_axis(op, changes)) is None:
        return _operator(op, changes, _)
    start, sizes = int(op.ins[1].values[axis]), op.ins[2].values.tolist()
    stop = changes[0][-1][0] if sizes[axis] < 0 else start + sizes[axis]
    if change := part_of(changes[0], start, stop):
        sizes[axis] = change[-1][1]
    return _with_sizes(op, 2, sizes), [change]


def _split(op: SPLIT_V, changes: Changes, _: Any) -> Followed:
    axis = _changed_axis(op, changes)
    if axis is None or axis != op.ins[2].values.item() % len(op.ins[0].shape):
        return _operator(op, changes, _)
    *leading, last = (y.shape[axis] for y in op.results)
    change = part_of(changes[0], sum(leading), sum(leading) + last)
    return _with_sizes(op, 1, [*leading, change[-1][1]]), [*[()] * len(leading), change]


def _post_process(op: TFLite_Detection_PostProcess, changes: Changes, _: Any) -> Followed:
    old, new = changes[1][-1] if changes[1] else (0, 0)
    require(op.num_classes + new > old, "needs a class besides the background")
    return replace(op, num_classes=op.num_classes + new - old), ()


def _declared(op: Operator, incoming: Changes, outgoing: Changes) -> Op:
    def resized(tensor: Any, change: Resizing) -> Any:
        sizes = dict(enumerate(tensor.shape))
        if not change or (isinstance(op, Filter) and tensor in op.results):
            return tensor
        sizes.update(filter(None, [carrier(sizes, change[-1:])]))
        return replace(tensor, shape=tuple(sizes.values()))

    pending = iter(incoming)
    operands = (resized(t, next(pending)) if t in op.computed else t for t in op.operands)
    results = map(resized, op.results, [*outgoing, *[()] * len(op.results)])
    return replace(op, operands=tuple(operands), results=tuple(results))


WITH_FEATURES: dict[Any, Any] = {Filter: _filter_with}
WITH_SHAPES: dict[Any, Any] = {Operator: _declared}
FOLLOW: dict[Any, Any] = {
    Operator: _operator,
    Filter: _filter,
    RESHAPE: _reshape_operator,
    CONCATENATION: _concatenation,
    STRIDED_SLICE: _strided_slice,
    SLICE: _slice_operator,
    SPLIT_V: _split,
    TFLite_Detection_PostProcess: _post_process,
    SHAPE: lambda op, *_: (op, ()),
}
