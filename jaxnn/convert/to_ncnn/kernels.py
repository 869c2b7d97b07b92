"""Converters of the operators that work on images and on sequences."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxnn.convert.to_ncnn.builder import LayoutBuilder, channels_first, natural
from jaxnn.convert.to_ncnn.source import Conversion, converts
from jaxnn.errors import Error
from jaxnn.layers.padding import Padding
from jaxnn.ops.ncnn.arithmetic import Binary
from jaxnn.ops.ncnn.spatial import SAME_UPPER
from jaxnn.ops.tflite import recurrent
from jaxnn.ops.tflite.convolution import SAME
from jaxnn.ops.tflite.declaration import Activation


def _image(source: Conversion, index: int = 0) -> str:
    return source.builder.get(source.tensor(index), channels_first(source.shape(index)))


def _per_axis(**sizes: Sequence[int]) -> dict[str, Any]:
    return {f"{key}_{axis}": n for key, each in sizes.items() for axis, n in zip("whd", each[::-1])}


def _pads(padding: Padding) -> dict[str, Any]:
    return dict(zip(["pad_top", "pad_bottom", "pad_left", "pad_right"], np.ravel(padding).tolist()))


def _filter(source: Conversion) -> dict[str, Any]:
    kernel, bias = source.stored(1), source.stored(source.op.roles[2])
    sizes = {
        "num_output": kernel.shape[-1],
        "weight_data_size": kernel.size,
        "bias_term": bias is not None,
    }
    return {"stored": {"weight": kernel, "bias": bias}, **sizes, **source.fused()}


def _as_one_image(source: Conversion, blocks: Sequence[int]) -> None:
    _, height, width, channels = source.out_shape
    source.builder.shapes[source.node.outputs[0]] = (
        1,
        height * blocks[0],
        width * blocks[1],
        channels,
    )
    source.builder.blocks[source.node.outputs[0]] = blocks


@converts("SPACE_TO_BATCH_ND")
def space_to_batch(source: Conversion) -> None:
    """TensorFlow's form of a dilated convolution begins with this, and ends with the inverse."""
    if len(blocks := source.stored(1).tolist()) != 2 or len(source.out_shape) != 4:
        raise Error("other than on an image")
    sides = dict(zip(["top", "bottom", "left", "right"], source.stored(2).ravel().tolist()))
    x = source.builder.layer("Padding", _image(source), **sides)
    _as_one_image(source, blocks)
    source.give(x, channels_first(source.out_shape))


@converts("BATCH_TO_SPACE_ND")
def batch_to_space(source: Conversion) -> None:
    if source.builder.blocks.get(source.tensor()) != source.stored(1).tolist():
        raise Error("other than after a dilated convolution")
    starts = source.stored(2)[:, 0]
    ends = tuple((starts + source.out_shape[1:3]).tolist())
    y = source.builder.layer(
        "Crop", _image(source), starts=tuple(starts.tolist()), ends=ends, axes=(1, 2)
    )
    source.give(y, channels_first(source.out_shape))


@converts("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D")
def convolution(source: Conversion) -> None:
    op, (*window, inputs, _) = source.op, source.stored(1).shape
    dilation = op.dilation
    if blocks := source.builder.blocks.get(source.tensor()):
        if max(op.stride) > 1:
            raise Error("with a stride, on a batch")
        dilation = np.multiply(dilation, blocks).tolist()
        _as_one_image(source, blocks)
    params = _filter(source) | _per_axis(kernel=window, stride=op.stride, dilation=dilation)
    params |= {"pad_left": SAME_UPPER} if op.padding == SAME and max(window) > 1 else {}
    params |= {"group": groups} if (groups := source.shape()[-1] // inputs) > 1 else {}
    kind = ("ConvolutionDepthWise" if groups > 1 else "Convolution") + ("3D" if window[2:] else "")
    source.give(
        source.builder.layer(kind, _image(source), **params),
        channels_first(source.out_shape),
        clamped=True,
    )


@converts("TRANSPOSE_CONV", "Convolution2DTransposeBias")
def deconvolution(source: Conversion) -> None:
    op, window, index = source.op, source.stored(1).shape[:2], source.op.roles[0]
    crop = np.array(op.crop(source.shape(index)[1:], window, [np.array(source.out_shape)]))
    bottom, right = (-crop[:, 1]).clip(0).tolist()
    params = (
        _filter(source) | _per_axis(kernel=window, stride=op.stride) | _pads(crop.clip(0).tolist())
    )
    params |= {"output_pad_bottom": bottom, "output_pad_right": right}
    y = source.builder.layer("Deconvolution", _image(source, index), **params)
    source.give(y, channels_first(source.out_shape), clamped=True)


@converts("FULLY_CONNECTED")
def fully_connected(source: Conversion) -> None:
    b, params, (inputs, outputs) = source.builder, _filter(source), source.stored(1).shape
    (x, axes), shape = b.held(source.tensor()), source.shape()
    if (
        np.prod(shape) == inputs
    ):  # The kernel's rows take the input's order, instead of the reverse.
        present = [axis for axis in axes if axis >= 0]
        rows = np.moveaxis(source.stored(1).reshape(*shape, outputs), present, range(len(present)))
        params["stored"]["weight"] = rows
        if len(axes) == 2:
            x = b.layer("Flatten", x)
        source.give(
            b.layer("InnerProduct", x, **params), (len(source.out_shape) - 1,), clamped=True
        )
        return
    matrix = b.layer("Reshape", b.get(source.tensor(), natural(shape)), w=inputs, h=-1)
    y = b.layer("InnerProduct", matrix, **params)
    source.give(b.reshaped(y, source.out_shape), natural(source.out_shape), clamped=True)


@converts("BATCH_MATMUL")
def matmul(source: Conversion) -> None:
    rank = len(source.out_shape)
    axes = tuple(range(1 if rank > 2 and source.out_shape[0] == 1 else 0, rank))
    swapped = (*axes[:-2], axes[-1], axes[-2])
    x, y = (
        source.operand(0, swapped if source.op.adj_x else axes, rank),
        source.operand(1, axes, rank),
    )
    source.give(source.builder.layer("MatMul", x, y, transB=source.op.adj_y), axes)


@converts("AVERAGE_POOL_2D", "MAX_POOL_2D")
def pooling(source: Conversion) -> None:
    op = source.op
    params = _per_axis(kernel=op.window, stride=op.stride) | _pads(
        op.pads(source.shape()[1:], op.window)
    )
    y = source.builder.layer(
        "Pooling", _image(source), pooling_type=op.kind != "MAX_POOL_2D", pad_mode=1, **params
    )
    source.give(y, channels_first(source.out_shape))


@converts("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resize(source: Conversion) -> None:
    op, b, old, new = source.op, source.builder, source.shape()[1:3], source.out_shape[1:3]
    points, linear = list(map(op.points, old, new)), op.kind == "RESIZE_BILINEAR"
    floors = [(np.arange(n, dtype="f") * np.float32(o / n)).astype(int) for o, n in zip(old, new)]
    linear = linear and max(old) > 1  # Older releases read beyond an axis of one cell.
    if max(old) == 1 or (
        op.align_corners != op.half_pixel_centers and min(old) > 1
        if linear
        else all(map(np.array_equal, points, floors))
    ):
        size = {"output_height": new[0], "output_width": new[1], "align_corner": op.align_corners}
        y = b.layer("Interp", _image(source), resize_type=1 + linear, **size)
    else:  # Interp has no such mode, so the points are spelt out.
        ys, xs = np.meshgrid(
            *(2 * p / max(n - 1, 1) - 1 for p, n in zip(points, old)), indexing="ij"
        )
        mode: Any = {
            "sample_type": 2 - linear,
            "padding_mode": 2,
            "align_corner": 1,
            "permute_fusion": 1,
        }
        y = b.layer("GridSample", _image(source), b.constant(np.stack([xs, ys])), **mode)
    source.give(y, channels_first(source.out_shape))


@converts("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def blocks(source: Conversion) -> None:
    kind, size = (
        ("Reorg", "stride")
        if source.op.kind == "SPACE_TO_DEPTH"
        else ("PixelShuffle", "upscale_factor")
    )
    y = source.builder.layer(kind, _image(source), mode=1, **{size: source.op.block_size})
    source.give(y, channels_first(source.out_shape))


@converts("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(source: Conversion) -> None:
    op, gates = source.op, (0, 1, 3, 2)
    firsts = {"weight": recurrent.KERNEL, "recurrent": recurrent.RECURRENT, "bias": recurrent.BIAS}
    plain = set(op.stored) == {first + gate for first in firsts.values() for gate in gates}
    if not plain or op.fused_activation_function != Activation.TANH:
        raise Error("with peepholes, a projection, normalisation or another activation")
    time = int(not op.time_major)
    if source.shape()[1 - time] > 1:
        raise Error("on a batch")
    stored = {
        key: np.hstack([source.stored(first + gate) for gate in gates])
        for key, first in firsts.items()
    }
    b, steps, size = source.builder, source.shape()[time], source.out_shape[-1]
    x = b.get(source.tensor(), (time, 2))
    if 0 < op.cell_clip < steps:  # A cell grows by less than 1 in a step.
        y = b.layer("Reshape", _clipped_steps(b, x, stored, steps, op.cell_clip), w=size, h=steps)
    else:
        sizes = {"num_output": size, "weight_data_size": stored["weight"].size}
        y = b.layer("LSTM", x, stored=stored, **sizes)
    source.give(y, (time, 2))


def _clipped_steps(
    b: LayoutBuilder, x: str, stored: Mapping[str, np.ndarray], steps: int, bound: float
) -> str:
    """An LSTM's outputs, end to end. ncnn's own layer cannot clip its cells."""
    add, mul = (partial(b.layer, "BinaryOp", op_type=each) for each in (Binary.ADD, Binary.MUL))
    size, width = stored["recurrent"].shape
    own = {key: stored[key] for key in ("weight", "bias")}
    sizes = {"num_output": width, "weight_data_size": stored["weight"].size, "bias_term": 1}
    rows = b.layer("Flatten", b.layer("InnerProduct", x, stored=own, **sizes))
    kernel, outputs = b.constant(stored["recurrent"].T), []
    hidden = cell = b.constant(np.zeros(size, np.float32))
    for row in b.layers("Slice", [rows], steps, slices=(width,) * steps):
        total = add(row, b.layer("MatMul", kernel, hidden))
        *gates, new = b.layers("Slice", [total], 4, slices=(size,) * 4)
        enter, keep, leave = (b.layer("Sigmoid", gate) for gate in gates)
        cell = add(mul(keep, cell), mul(enter, b.layer("TanH", new)))
        cell = b.layer("Clip", cell, min=-bound, max=bound)
        outputs.append(hidden := mul(leave, b.layer("TanH", cell)))
    return b.layer("Concat", *outputs)
