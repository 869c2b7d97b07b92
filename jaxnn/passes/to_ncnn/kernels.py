"""Converters of the operators that work on images and on sequences."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxnn.errors import Error, warn
from jaxnn.layers.padding import Padding
from jaxnn.ops.ncnn.spatial import SAME_UPPER
from jaxnn.ops.tflite import recurrent
from jaxnn.ops.tflite.convolution import SAME
from jaxnn.ops.tflite.declaration import Activation
from jaxnn.passes.to_ncnn.builder import channels_first, natural
from jaxnn.passes.to_ncnn.step import Step, converts


def _image(step: Step, index: int = 0) -> str:
    return step.builder.get(step.tensor(index), channels_first(step.shape(index)))


def _per_axis(**sizes: Sequence[int]) -> dict[str, Any]:
    return {f"{key}_{axis}": n for key, each in sizes.items() for axis, n in zip("whd", each[::-1])}


def _pads(padding: Padding) -> dict[str, Any]:
    return dict(zip(["pad_top", "pad_bottom", "pad_left", "pad_right"], np.ravel(padding).tolist()))


def _filter(step: Step) -> dict[str, Any]:
    kernel, bias = step.stored(1), step.stored(step.op.roles[2])
    sizes = {
        "num_output": kernel.shape[-1],
        "weight_data_size": kernel.size,
        "bias_term": bias is not None,
    }
    return {"stored": {"weight": kernel, "bias": bias}, **sizes, **step.fused()}


def _as_one_image(step: Step, blocks: Sequence[int]) -> None:
    _, height, width, channels = step.out_shape
    step.builder.shapes[step.node.outputs[0]] = 1, height * blocks[0], width * blocks[1], channels
    step.builder.blocks[step.node.outputs[0]] = blocks


@converts("SPACE_TO_BATCH_ND")
def space_to_batch(step: Step) -> None:
    """TensorFlow's form of a dilated convolution begins with this, and ends with the inverse."""
    if len(blocks := step.stored(1).tolist()) != 2 or len(step.out_shape) != 4:
        raise Error("other than on an image")
    sides = dict(zip(["top", "bottom", "left", "right"], step.stored(2).ravel().tolist()))
    x = step.builder.layer("Padding", _image(step), **sides)
    _as_one_image(step, blocks)
    step.give(x, channels_first(step.out_shape))


@converts("BATCH_TO_SPACE_ND")
def batch_to_space(step: Step) -> None:
    if step.builder.blocks.get(step.tensor()) != step.stored(1).tolist():
        raise Error("other than after a dilated convolution")
    starts = step.stored(2)[:, 0]
    ends = tuple((starts + step.out_shape[1:3]).tolist())
    y = step.builder.layer(
        "Crop", _image(step), starts=tuple(starts.tolist()), ends=ends, axes=(1, 2)
    )
    step.give(y, channels_first(step.out_shape))


@converts("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D")
def convolution(step: Step) -> None:
    op, (*window, inputs, _) = step.op, step.stored(1).shape
    dilation = op.dilation
    if blocks := step.builder.blocks.get(step.tensor()):
        if max(op.stride) > 1:
            raise Error("with a stride, on a batch")
        dilation = np.multiply(dilation, blocks).tolist()
        _as_one_image(step, blocks)
    params = _filter(step) | _per_axis(kernel=window, stride=op.stride, dilation=dilation)
    params |= {"pad_left": SAME_UPPER} if op.padding == SAME and max(window) > 1 else {}
    params |= {"group": groups} if (groups := step.shape()[-1] // inputs) > 1 else {}
    kind = "Convolution" + "DepthWise" * (groups > 1) + "3D" * (len(window) == 3)
    step.give(
        step.builder.layer(kind, _image(step), **params),
        channels_first(step.out_shape),
        clamped=True,
    )


@converts("TRANSPOSE_CONV", "Convolution2DTransposeBias")
def deconvolution(step: Step) -> None:
    op, window, index = step.op, step.stored(1).shape[:2], step.op.roles[0]
    crop = np.array(op.crop(step.shape(index)[1:], window, [np.array(step.out_shape)]))
    bottom, right = (-crop[:, 1]).clip(0).tolist()
    params = (
        _filter(step) | _per_axis(kernel=window, stride=op.stride) | _pads(crop.clip(0).tolist())
    )
    params |= {"output_pad_bottom": bottom, "output_pad_right": right}
    y = step.builder.layer("Deconvolution", _image(step, index), **params)
    step.give(y, channels_first(step.out_shape), clamped=True)


@converts("FULLY_CONNECTED")
def fully_connected(step: Step) -> None:
    b, params, (inputs, outputs) = step.builder, _filter(step), step.stored(1).shape
    (x, axes), shape = b.held(step.tensor()), step.shape()
    if (
        np.prod(shape) == inputs
    ):  # The kernel's rows take the input's order, instead of the reverse.
        present = [axis for axis in axes if axis >= 0]
        rows = np.moveaxis(step.stored(1).reshape(*shape, outputs), present, range(len(present)))
        params["stored"]["weight"] = rows
        if len(axes) == 2:
            x = b.layer("Flatten", x)
        step.give(b.layer("InnerProduct", x, **params), (len(step.out_shape) - 1,), clamped=True)
        return
    matrix = b.layer("Reshape", b.get(step.tensor(), natural(shape)), w=inputs, h=-1)
    y = b.layer("InnerProduct", matrix, **params)
    step.give(b.reshaped(y, step.out_shape), natural(step.out_shape), clamped=True)


@converts("BATCH_MATMUL")
def matmul(step: Step) -> None:
    rank = len(step.out_shape)
    axes = tuple(range(rank > 2 and step.out_shape[0] == 1, rank))
    swapped = (*axes[:-2], axes[-1], axes[-2])
    x, y = step.operand(0, swapped if step.op.adj_x else axes, rank), step.operand(1, axes, rank)
    step.give(step.builder.layer("MatMul", x, y, transB=step.op.adj_y), axes)


@converts("AVERAGE_POOL_2D", "MAX_POOL_2D")
def pooling(step: Step) -> None:
    op = step.op
    params = _per_axis(kernel=op.window, stride=op.stride) | _pads(
        op.pads(step.shape()[1:], op.window)
    )
    y = step.builder.layer(
        "Pooling", _image(step), pooling_type=op.kind != "MAX_POOL_2D", pad_mode=1, **params
    )
    step.give(y, channels_first(step.out_shape))


@converts("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resize(step: Step) -> None:
    op, b, old, new = step.op, step.builder, step.shape()[1:3], step.out_shape[1:3]
    points, linear = list(map(op.points, old, new)), op.kind == "RESIZE_BILINEAR"
    floors = [(np.arange(n, dtype="f") * np.float32(o / n)).astype(int) for o, n in zip(old, new)]
    if (
        op.align_corners != op.half_pixel_centers
        if linear
        else all(map(np.array_equal, points, floors))
    ):
        size = {"output_height": new[0], "output_width": new[1], "align_corner": op.align_corners}
        y = b.layer("Interp", _image(step), resize_type=1 + linear, **size)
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
        y = b.layer("GridSample", _image(step), b.constant(np.stack([xs, ys])), **mode)
    step.give(y, channels_first(step.out_shape))


@converts("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def blocks(step: Step) -> None:
    kind, size = (
        ("Reorg", "stride")
        if step.op.kind == "SPACE_TO_DEPTH"
        else ("PixelShuffle", "upscale_factor")
    )
    y = step.builder.layer(kind, _image(step), mode=1, **{size: step.op.block_size})
    step.give(y, channels_first(step.out_shape))


@converts("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(step: Step) -> None:
    op, gates = step.op, (0, 1, 3, 2)
    firsts = {"weight": recurrent.KERNEL, "recurrent": recurrent.RECURRENT, "bias": recurrent.BIAS}
    plain = set(op.stored) == {first + gate for first in firsts.values() for gate in gates}
    if not plain or op.fused_activation_function != Activation.TANH:
        raise Error("with peepholes, a projection, normalisation or another activation")
    time = int(not op.time_major)
    if step.shape()[1 - time] > 1:
        raise Error("on a batch")
    if 0 < op.cell_clip < step.shape()[time]:  # A cell grows by less than 1 in a step.
        warn(
            f"ncnn cannot clip the cells of {step.node}, so results differ beyond {op.cell_clip:g}"
        )
    stored = {
        key: np.hstack([step.stored(first + gate) for gate in gates])
        for key, first in firsts.items()
    }
    sizes = {"num_output": step.out_shape[-1], "weight_data_size": stored["weight"].size}
    y = step.builder.layer(
        "LSTM", step.builder.get(step.tensor(), (time, 2)), stored=stored, **sizes
    )
    step.give(y, (time, 2))
