"""How channels flow through ncnn's layers."""

import itertools
import math
from dataclasses import replace
from functools import partial
from typing import Any

from jaxnn.core import Op
from jaxnn.errors import require
from jaxnn.ops.ncnn import Layer, mat, normalization
from jaxnn.ops.ncnn.activation import Pointwise, PReLU
from jaxnn.ops.ncnn.basic import MemoryData, Split
from jaxnn.ops.ncnn.convolution import Convolving, Filter
from jaxnn.ops.ncnn.deconvolution import Deconvolution1D, Deconvolution3D
from jaxnn.ops.ncnn.detection import PriorBox
from jaxnn.ops.ncnn.linear import Broadcast, Gemm, InnerProduct
from jaxnn.ops.ncnn.pooling import Pooling1D
from jaxnn.ops.ncnn.reduction import Reduction
from jaxnn.ops.ncnn.resampling import Interp
from jaxnn.ops.ncnn.reshaping import (
    NO_BATCH_AXIS,
    ExpandDims,
    Flatten,
    Permute,
    PixelShuffle,
    Reshape,
    ShuffleChannel,
    Squeeze,
)
from jaxnn.ops.ncnn.slicing import Border, Concat, Crop, Padding, Slice
from jaxnn.passes.channels import flow
from jaxnn.passes.channels.flow import Channels, Count, Flow, Site


def _kernel(op: Layer) -> tuple[int, ...]:
    return next(spec.shape for spec in op.weights() if spec.name == "weight")


def _filter(op: Filter, site: Site) -> Flow:
    require(not op.dynamic, "has no kernel of its own")
    ids, kernel, spreads = site.ids(0), _kernel(op), not isinstance(op, Convolving)
    require(len(ids) == kernel[-2] * op.groups, "takes its input for another shape")
    found = flow.filtered(site, ids, 0, kernel, has_bias=op.bias_term, spreads=spreads)
    axes = found.slices["weight"]

    def edit(count: Count) -> Op:
        inputs, outputs = count(axes[-2]) if found.reading else 1, count(axes[-1])
        groups = {} if found.reading else {"group": count(ids)}
        size = inputs * outputs * math.prod(op.window)
        return op.edited(num_output=outputs, weight_data_size=size, **groups)

    return replace(found, edit=edit)


def _inner_product(op: InnerProduct, site: Site) -> Flow:
    (shape,) = op.conform(*site.shapes)
    ids = site.along(site.reshaped(shape), shape, -1)
    found = flow.filtered(site, ids, -1, _kernel(op), has_bias=op.bias_term)

    def edit(count: Count) -> Op:
        outputs = count(found.slices["weight"][-1])
        return op.edited(num_output=outputs, weight_data_size=outputs * count(ids))

    return replace(found, edit=edit)


def _gemm(op: Gemm, site: Site) -> Flow:
    bias = op.constant_broadcast_type_C if op.constantC else Broadcast.NONE
    is_dense = op.constantB and len(site.shapes) == 1 and len(site.shapes[0]) == 2
    is_plain = not (op.constantA or op.transA or op.output_transpose) and op.beta == 1
    require(is_dense and is_plain and bias in (Broadcast.NONE, Broadcast.N), "is no dense layer")
    found = flow.filtered(site, site.ids(-1), -1, _kernel(op), has_bias=bias is Broadcast.N)
    axes = found.slices["weight"]
    return replace(found, edit=lambda n: op.edited(constantK=n(axes[-2]), constantN=n(axes[-1])))


def _pointwise(op: Pointwise, site: Site) -> Flow:
    return Flow([flow.broadcast(site, op.conform(*site.shapes))])


def _per_channel(size: str, op: Layer, site: Site) -> Flow:
    ids = site.ids(0)
    if len(site.shapes) > 1:  # A Scale with its factors from an input.
        require(len(site.results) == 1, "gives its factors back")
        site.link(ids, site.along(site.reshaped((len(ids),), 1), (len(ids),), 0))
        return Flow([Channels(0, ids)])
    if getattr(op, size) == 1 and isinstance(op, PReLU):
        return Flow([Channels(0, ids)])
    by_channel = len(site.shapes[0]) > 2 or op.needs is not normalization.Bias.needs
    require(by_channel and getattr(op, size) == len(ids), "has no entry for each channel")
    slices = {spec.name: {0: ids} for spec in op.weights()}
    return Flow([Channels(0, ids)], lambda count: op.edited(**{size: count(ids)}), slices)


def _memory(op: MemoryData, site: Site) -> Flow:
    """A vector, or a blob of one element for each channel, goes with what it is combined with."""
    require(1 < op.shape[0] == math.prod(op.shape), "is not one number for each channel")
    ids, axis = site.fresh(op.shape[0]), mat.axes(len(op.shape))[0]
    return Flow([Channels(0, ids)], lambda n: op.edited(**{axis: n(ids)}), {"data": {0: ids}})


def _spatial(op: Layer, site: Site) -> Flow:
    """Other inputs only give a size, which may be that of their channels unless they are images."""
    rank = getattr(op, "rank", 2) + 1
    is_vector = isinstance(op, Interp) and len(site.shapes[0]) == 1
    require(len(site.shapes[0]) == rank or is_vector, "takes its input for another shape")
    require("c" not in getattr(op, "size_expr", ""), "counts channels")
    for x, shape in zip(site.inputs[1:], site.shapes[1:]):
        site.along(x if len(shape) == rank else site.hold(x), shape, 0)  # type: ignore[func-returns-value]
    return flow.within_channels(site, 0)


def _padding(op: Padding, site: Site) -> Flow:
    rank = len(site.shapes[0])
    require(rank > 2 and not any(op.weights()), "has no channels, or a value for each")
    if rank == 4 or not (op.front or op.behind):
        return flow.within_channels(site, 0)
    require(op.type is Border.CONSTANT, "repeats its channels")
    y, *ends = flow.padded(site, Channels(0, site.ids(0)), op.front, op.behind)
    return Flow([y], lambda count: op.edited(front=count(ends[0]), behind=count(ends[1])))


def _priors(_: PriorBox, site: Site) -> Flow:
    for x, shape in zip(site.inputs, site.shapes):
        site.along(x, shape, 0)
    return Flow([None])


def _slice(op: Slice, site: Site) -> Flow:
    axis = mat.axis_index(op.axis, len(site.shapes[0]))
    outputs = flow.parts(site, axis)

    def edit(count: Count) -> Op:
        sizes = tuple(count(x.ids) for x in outputs if x)
        return replace(Slice.of(slices=sizes, axis=op.axis), num_outputs=op.num_outputs)

    return Flow(outputs, edit if site.inputs[0] and site.inputs[0].axis == axis else None)


def _crop(op: Crop, site: Site) -> Flow:
    if not (x := site.inputs[0]):
        require(not any(site.inputs), "takes a size from channels")
        return Flow([None])
    bounds, shape = op.bounds(*site.shapes), site.shapes[0]
    start, end = bounds[x.axis]
    ids = x.ids[start:end]
    if len(site.shapes) > 1:  # It is cut to the size of a second input, channels and all.
        require(len(site.shapes[1]) == len(shape) and not any(op.formulas), "is not understood")
        site.link(ids, site.along(site.inputs[1], site.shapes[1], x.axis))
        require(len(ids) == len(x.ids), "cuts its channels to another blob's")
        return Flow([x])
    require(not any(op.formulas), "computes its region")
    if len(ids) == len(x.ids):  # A size that is too large for the new input is cut to it.
        return Flow([x])
    others = (pair == (0, n) for axis, (pair, n) in enumerate(zip(bounds, shape)) if axis != x.axis)
    require(all(others), "cuts its channels and other axes at once")

    def edit(count: Count) -> Op:
        return Crop.of(starts=(count(x.ids[:start]),), ends=(count(x.ids[:end]),), axes=(x.axis,))

    return Flow([Channels(x.axis, ids)], edit)


def _reshape(op: Reshape, site: Site) -> Flow:
    is_plain = {op.input_batch_axis, op.output_batch_axis} == {NO_BATCH_AXIS}
    require(is_plain and not op.shape_expr, "computes its shape")
    if not (y := site.reshaped(site.results[0])):
        return Flow([None])
    name = (names := mat.axes(len(site.results[0])))[y.axis]
    source = mat.axes(len(site.shapes[0]))[site.inputs[0].axis]  # type: ignore[union-attr]
    require(source == name or source not in names or getattr(op, source), "copies a size")
    return Flow([y], lambda n: op.edited(**{} if getattr(op, name) == -1 else {name: n(y.ids)}))


def _permute(op: Permute, site: Site) -> Flow:
    orders = list(itertools.permutations(range(len(site.shapes[0]))))
    return Flow([site.moved(lambda x: x.transpose(orders[op.order_type % len(orders)]))])


def _shuffle(op: ShuffleChannel, site: Site) -> Flow:
    """Each group must lose the same places, for the others to go where they went."""
    require(len(site.shapes[0]) > 2, "has no channels")
    ids = site.ids(0)
    groups = ids.reshape(-1, op.group).T if op.reverse else ids.reshape(op.group, -1)
    site.link(*groups)
    return Flow([Channels(0, (groups if op.reverse else groups.T).ravel())])


def _pixel_shuffle(op: PixelShuffle, site: Site) -> Flow:
    require(len(site.shapes[0]) == 3, "has no channels")
    ids, count = site.ids(0), op.upscale_factor**2
    places = ids.reshape(count, -1) if op.mode else ids.reshape(-1, count).T
    return Flow([Channels(0, site.link(*places))])


def _reduction(op: Reduction, site: Site) -> Flow:
    rank = len(site.shapes[0])
    everything = op.reduce_all or rank == 1
    return flow.reduced(site, range(rank) if everything else mat.axis_indices(op.axes, rank))


FLOWS: dict[Any, Any] = {
    Convolving | Deconvolution1D | Deconvolution3D: _filter,
    InnerProduct: _inner_product,
    Gemm: _gemm,
    Split: flow.same,
    Pointwise: _pointwise,
    PReLU: partial(_per_channel, "num_slope"),
    normalization.Scale: partial(_per_channel, "scale_data_size"),
    normalization.Bias: partial(_per_channel, "bias_data_size"),
    normalization.BatchNorm | normalization.InstanceNorm: partial(_per_channel, "channels"),
    MemoryData: _memory,
    Pooling1D | Interp: _spatial,
    Padding: _padding,
    PriorBox: _priors,
    Concat: lambda op, site: Flow(
        [flow.joined(site, mat.axis_index(op.axis, len(site.shapes[0])))]
    ),
    Slice: _slice,
    Crop: _crop,
    Reshape: _reshape,
    Flatten | Squeeze | ExpandDims: lambda _, site: Flow([site.reshaped(site.results[0])]),
    Permute: _permute,
    ShuffleChannel: _shuffle,
    PixelShuffle: _pixel_shuffle,
    Reduction: _reduction,
}
RESIZED: dict[Any, Any] = {Layer: lambda op, *_: op.edited()}
