"""How ncnn's layers take a new number of outputs, or follow one that has."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

from jaxnn.core import Op
from jaxnn.errors import Error, require
from jaxnn.ops.ncnn import Layer, activation, detection, linear, normalization
from jaxnn.ops.ncnn.declaration import UNSET
from jaxnn.ops.ncnn.reshaping import Reshape
from jaxnn.ops.ncnn.slicing import Concat, Crop, Slice
from jaxnn.passes.head.sizes import STUCK, Changes, Followed, carrier, features, first, part_of


def _projection_with(op: activation.Projection, count: int) -> Op:
    return op.edited(
        num_output=count, weight_data_size=op.weight_data_size // op.num_output * count
    )


def _layer(op: Layer, changes: Changes, _: Any) -> Followed:
    require(not any(op.weights()), STUCK)
    return op.edited(), [first(changes)] * op.num_outputs


def _per_channel(count: str, op: Layer, changes: Changes, _: Any) -> Followed:
    old, new = first(changes)[-1]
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
    if not (found := carrier(sizes, change)):
        return op.edited(), [change]  # A size of -1 or 0 follows by itself.
    axis, new = found
    if op.shape_expr:
        literals[int(axis)] = str(new)
    layer = op.edited(**{"shape_expr": ",".join(literals)} if op.shape_expr else {axis: new})
    return layer, [(*change, (sizes[axis], new))]


def _concat(op: Concat, changes: Changes, widths: Sequence[int | None]) -> Followed:
    if op.axis != 0 or not all(widths):
        return op.edited(), [first(changes)]
    total = sum(filter(None, widths))
    growth = sum(new - old for *_, (old, new) in filter(None, changes))
    return op.edited(), [(*first(changes), (total, total + growth))]


def _slice(op: Slice, changes: Changes, _: Any) -> Followed:
    old, new = changes[0][-1]
    parts = [end - start for start, end in itertools.pairwise(op.edges(old))]
    joined = [part for part in parts if part in dict(changes[0])]
    is_split = joined or op.axis == 0 or sum(op.slices) == old
    if op.edges(old)[-1] != old or min(parts) < 1 or not is_split:
        return _layer(op, changes, _)  # It splits another axis.
    # The part that a Concat put there grows, or else the largest, as the classes usually are.
    index = parts.index(joined[0] if joined else max(parts))
    change = ((old, new), (parts[index], parts[index] + new - old))
    parts[index] += new - old
    require(parts[index] > 0, f"cannot split the new head's {new} outputs")
    inner = tuple(itertools.accumulate(parts[:-1]))
    layer = op.edited(indices=inner) if op.indices else op.edited(slices=tuple(parts))
    return layer, [change if i == index else () for i in range(len(parts))]


def _crop(op: Crop, changes: Changes, _: Any) -> Followed:
    """The file does not say which axis has the head's outputs, so the range must fit them."""
    old, new = first(changes)[-1]
    if len(op.starts) != 1 or len(op.ends) != 1 or not 0 <= op.starts[0] < old:
        return _layer(op, changes, _)
    (start,), (end,) = op.starts, op.ends
    if end != UNSET and -end in (earlier := dict(changes[0][:-1])):  # It leaves out the head.
        return op.edited(ends=(-earlier[-end],)), ()
    change = part_of(changes[0], start, old if end <= 0 else end)
    return op.edited(ends=(new if end == old else end,)), [change]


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


WITH_FEATURES: dict[Any, Any] = {
    activation.Projection: _projection_with,
    linear.Gemm: lambda op, count: op.edited(constantN=count),
}
FOLLOW: dict[Any, Any] = {
    Layer: _layer,
    activation.PReLU: partial(_per_channel, "num_slope"),
    normalization.Scale | normalization.Normalize: partial(_per_channel, "scale_data_size"),
    normalization.Bias: partial(_per_channel, "bias_data_size"),
    normalization.BatchNorm | normalization.InstanceNorm: partial(_per_channel, "channels"),
    normalization.RMSNorm: partial(_per_channel, "affine_size"),
    activation.Projection: _projection,
    Reshape: _reshape,
    Concat: _concat,
    Slice: _slice,
    Crop: _crop,
    detection.DetectionOutput: _ssd,
    detection.YoloDetectionOutput: _yolo,
}
