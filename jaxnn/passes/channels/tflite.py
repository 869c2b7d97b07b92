"""How channels flow through TFLite's operators."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxnn.core import Op, Source
from jaxnn.errors import require
from jaxnn.ops.tflite import Operator, activation, arithmetic, pooling, shaping
from jaxnn.ops.tflite.convolution import CONV_2D, CONV_3D_TRANSPOSE, TRANSPOSE_CONV
from jaxnn.ops.tflite.declaration import Broadcasting
from jaxnn.ops.tflite.indexing import SLICE, STRIDED_SLICE
from jaxnn.ops.tflite.linear import FULLY_CONNECTED, Filter
from jaxnn.ops.tflite.reduction import Reducer
from jaxnn.ops.tflite.resampling import Resize
from jaxnn.passes.channels import flow
from jaxnn.passes.channels.flow import Channels, Count, Flow, Site


def _values(op: Operator, index: int) -> np.ndarray:
    require(op.ins[index].source is Source.STORED, "takes a size from the data")
    return op.ins[index].values.copy()


def _with_entry(op: Any, index: int, place: Any, value: Any) -> Any:
    values = _values(op, index)
    values[place] = value
    return op.with_operand(index, data=values.tobytes())


def _only_input(op: Operator, site: Site, index: int = 0) -> None:
    require(len(site.shapes) == 1 and op.ins[index].source is Source.COMPUTED, "is not understood")


def _filter(op: Filter, site: Site) -> Flow:
    _only_input(op, site, op.roles[0])
    kernel, bias, shape = op.ins[1].shape, op.operand(op.roles[2]), site.shapes[0]
    require(not bias or bias.shape == kernel[-1:], "has a bias of another shape")
    if isinstance(op, FULLY_CONNECTED):
        shape = math.prod(shape) // kernel[0], kernel[0]
    ids = site.along(site.reshaped(shape), shape, -1)
    spreads = isinstance(op, TRANSPOSE_CONV | CONV_3D_TRANSPOSE)
    found = flow.filtered(site, ids, -1, kernel, has_bias=bool(bias), spreads=spreads)
    if not op.roles[0]:
        return found
    return replace(found, edit=lambda n: _with_entry(op, 0, -1, n(found.slices["weight"][-1])))


def _elementwise(op: Operator, site: Site) -> Flow:
    rank = len(site.results[0])
    y = flow.broadcast(site, [(1,) * (rank - len(shape)) + shape for shape in site.shapes])
    if not y:
        return Flow([None])
    axis = y.axis - rank
    stored = (t for t in op.ins if t and t.source is Source.STORED)
    require(all(t.is_real or math.prod(t.shape) == 1 for t in stored), "has stored integers")
    sizes = {name: (*[1] * rank, *t.shape)[axis] for name, t in op.stored_types.items()}
    return Flow([y], None, {name: {axis: y.ids} for name, size in sizes.items() if size > 1})


def _spatial(op: Operator, site: Site) -> Flow:
    require(op.ins[0].source is Source.COMPUTED, "is not understood")
    return flow.within_channels(site, -1)


def _concatenation(op: shaping.CONCATENATION, site: Site) -> Flow:
    require(len(site.shapes) == len(op.operands), "joins a stored blob")
    return Flow([flow.joined(site, op.axis)])


def _split(op: shaping.SPLIT, site: Site) -> Flow:
    """Its parts must stay equal."""
    _only_input(op, site, 1)
    outputs = flow.parts(site, _values(op, 0).item())
    if outputs[0]:
        site.link(*(x.ids for x in outputs if x))
    return Flow(outputs)


def _split_v(op: shaping.SPLIT_V, site: Site) -> Flow:
    _only_input(op, site)
    outputs = flow.parts(site, axis := _values(op, 2).item() % len(site.shapes[0]))
    if not outputs[0] or outputs[0].axis != axis:
        return Flow(outputs)
    return Flow(outputs, lambda n: _with_entry(op, 1, ..., [n(x.ids) for x in outputs if x]))


def _slice(op: SLICE | STRIDED_SLICE, site: Site) -> Flow:
    _only_input(op, site)
    if not (x := site.inputs[0]):
        return Flow([None])
    begins, is_strided = _values(op, 1), isinstance(op, STRIDED_SLICE)
    require(len(begins) == len(site.shapes[0]) == len(site.results[0]), "changes the rank")
    start = int(begins[x.axis])
    if isinstance(op, STRIDED_SLICE):
        part = op.index(*(_values(op, index) for index in (1, 2, 3)))[x.axis]  # type: ignore[arg-type]
        is_plain = not (op.ellipsis_mask or op.new_axis_mask or op.offset)
        require(is_plain and part.step == 1, "steps over channels")
        start = part.indices(len(x.ids))[0]
    end = start + site.results[0][x.axis]

    def edit(count: Count) -> Op:
        first, last = count(x.ids[:start]), count(x.ids[:end])
        moved = _with_entry(op, 1, x.axis, first)
        return _with_entry(moved, 2, x.axis, last if is_strided else last - first)

    return Flow([Channels(x.axis, x.ids[start:end])], edit)


def _pad(op: Operator, site: Site) -> Flow:
    _only_input(op, site)
    if not (x := site.inputs[0]):
        return Flow([None])
    widths = _values(op, 1)[x.axis]
    require(isinstance(op, shaping.PAD) or not widths.any(), "mirrors its channels")
    y, before, after = flow.padded(site, x, *widths.tolist())
    return Flow([y], lambda count: _with_entry(op, 1, x.axis, [count(before), count(after)]))


def _reshape(op: shaping.RESHAPE, site: Site) -> Flow:
    _only_input(op, site)
    if not (y := site.reshaped(site.results[0])):
        return Flow([None])
    shape = _values(op, 1).tolist() if op.shape_is_operand else list(op.new_shape)

    def edit(count: Count) -> Op:
        new = [count(y.ids) if axis == y.axis and n > 0 else n for axis, n in enumerate(shape)]
        edited = _with_entry(op, 1, ..., new) if op.shape_is_operand else op
        return replace(edited, new_shape=tuple(new))

    return Flow([y], edit)


def _transpose(op: shaping.TRANSPOSE, site: Site) -> Flow:
    _only_input(op, site)
    return Flow([site.moved(lambda x: x.transpose(_values(op, 1)))])


def _reducer(op: Reducer, site: Site) -> Flow:
    _only_input(op, site)
    return flow.reduced(site, sorted({*(_values(op, 1).ravel() % len(site.shapes[0])).tolist()}))


def _depth_to_space(op: shaping.DEPTH_TO_SPACE, site: Site) -> Flow:
    return Flow([Channels(3, site.link(*site.ids(-1).reshape(op.block_size**2, -1)))])


def _resized(
    op: Operator,
    weights: Mapping[str, Any],
    inputs: Sequence[Mapping[int, int]],
    outputs: Sequence[Mapping[int, int]],
) -> Op:
    """With the new shapes of its weights, and the new sizes along some axes of its blobs."""

    def sized(tensor: Any, sizes: Mapping[int, int]) -> Any:
        return replace(tensor, shape=tuple(sizes.get(a, n) for a, n in enumerate(tensor.shape)))

    for index, spec in zip(op.stored, op.weights()):
        shape = weights[spec.name].transpose(np.argsort(spec.order)).shape
        op = op.with_operand(index, shape=shape, data=b"", sample=b"")
    pending = iter(inputs)
    operands = (
        sized(t, next(pending)) if t and t.source is Source.COMPUTED else t for t in op.operands
    )
    return replace(op, operands=tuple(operands), results=tuple(map(sized, op.results, outputs)))


_UNARY = activation.Tabulated | activation.RELU | activation.LEAKY_RELU | activation.HARD_SWISH
FLOWS: dict[Any, Any] = {
    CONV_2D | TRANSPOSE_CONV | FULLY_CONNECTED: _filter,
    _UNARY | arithmetic.ABS | arithmetic.Unary | Broadcasting: _elementwise,
    pooling.AVERAGE_POOL_2D | pooling.MAX_POOL_2D | pooling.L2_POOL_2D | Resize: _spatial,
    shaping.CONCATENATION: _concatenation,
    shaping.SPLIT: _split,
    shaping.SPLIT_V: _split_v,
    SLICE | STRIDED_SLICE: _slice,
    shaping.PAD | shaping.MIRROR_PAD: _pad,
    shaping.RESHAPE: _reshape,
    shaping.SQUEEZE | shaping.EXPAND_DIMS: lambda _, site: Flow([site.reshaped(site.results[0])]),
    shaping.TRANSPOSE: _transpose,
    shaping.DEPTH_TO_SPACE: _depth_to_space,
    Reducer: _reducer,
}
RESIZED: dict[Any, Any] = {Operator: _resized}
