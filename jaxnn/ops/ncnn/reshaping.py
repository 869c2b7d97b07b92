"""The types that change a blob's shape or the order of its elements, and keep its type."""

import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxnn import layers
from jaxnn.core import AxisOp, Batch, Layout, Weights
from jaxnn.errors import Error, require
from jaxnn.layers.shapes import Shape, axis_index, resolved
from jaxnn.ops.ncnn import expressions, mat
from jaxnn.ops.ncnn.declaration import UNSET, Ints, Layer, param

NO_BATCH_AXIS = 233


class Movement(Layer):
    """Moves elements without computing on them, so indices stay integers."""

    casts_inputs = False


class Reshape(Movement, index=27):
    """A size of 0 is the input's, and -1 the rest. Ids 12 and 13 bring in ncnn's batch axis."""

    takes_batches = True

    w: int = param(0, UNSET)
    h: int = param(1, UNSET)
    c: int = param(2, UNSET)
    shape_expr: str = param(6, "")
    d: int = param(11, UNSET)
    input_batch_axis: int = param(12, NO_BATCH_AXIS)
    output_batch_axis: int = param(13, NO_BATCH_AXIS)

    def check(self) -> None:
        expressions.check(self.shape_expr)
        if not self.shape_expr and self.w == UNSET:
            raise Error("has no shape")

    def target(self, batches: Sequence[Array]) -> list[int]:
        if self.shape_expr:
            sizes = [mat.sizes(x.shape[1:]) | {"n": len(x)} for x in batches]
            return expressions.evaluate(self.shape_expr, sizes)[::-1]
        rank = (self.w, self.h, self.c, self.d, UNSET).index(UNSET)
        return [getattr(self, axis) for axis in mat.AXES[rank]]

    def __call__(
        self, weights: Weights, blob: Array | Batch, *others: Array | Batch
    ) -> Array | Batch:
        batches = [x.data if isinstance(x, Batch) else x[None] for x in (blob, *others)]
        x, target = batches[0], self.target(batches)
        require(target, "has no shape")
        if self.input_batch_axis == self.output_batch_axis == NO_BATCH_AXIS:
            own = mat.sizes(x.shape[1:])
            sample = [n or own[axis] for n, axis in zip(target, mat.axes(len(target)))]
            y = x.reshape(len(x), *resolved(sample, math.prod(x.shape[1:])))
        else:
            if self.input_batch_axis != NO_BATCH_AXIS:
                x = jnp.moveaxis(x, 0, axis_index(self.input_batch_axis, x.ndim))
            elif len(x) == 1:
                x = x[0]
            else:
                raise Error("has no input batch axis, but gets a batch")
            y = x.reshape(
                resolved([n or old for n, old in zip(target, x.shape + (0,) * 5)], x.size)
            )
            if self.output_batch_axis == NO_BATCH_AXIS:
                return y
            y = jnp.moveaxis(y, axis_index(self.output_batch_axis, y.ndim), 0)
        return Batch(y) if isinstance(blob, Batch) or len(y) > 1 else y[0]


class Flatten(Movement, index=14):
    """Makes a vector."""

    def __call__(self, weights: Weights, x: Array) -> Array:
        return x.ravel()


class Squeeze(Movement, index=44):
    """Removes those of the chosen axes whose size is 1."""

    squeeze_w: bool = param(0)
    squeeze_h: bool = param(1)
    squeeze_c: bool = param(2)
    axes: Ints = param(3, ())
    squeeze_d: bool = param(11)

    def __call__(self, weights: Weights, x: Array) -> Array:
        flagged = [i for i, axis in enumerate(mat.axes(x.ndim)) if getattr(self, f"squeeze_{axis}")]
        chosen = mat.axis_indices(self.axes, x.ndim) if self.axes else flagged
        return jnp.atleast_1d(x.squeeze([axis for axis in chosen if x.shape[axis] == 1]))


class ExpandDims(Movement, index=45):
    """Inserts axes of size 1, as far as the result has at most four."""

    axes: Ints = param(3, ())

    def __call__(self, weights: Weights, x: Array) -> Array:
        rank = x.ndim + len(self.axes)
        if rank > 4 or not (chosen := mat.axis_indices(self.axes, rank)):
            return x
        # Each axis that is out of range or repeated still adds one, at the front.
        return jnp.expand_dims(jnp.array(x, copy=False, ndmin=rank - len(chosen)), chosen)


class Permute(Movement, index=47):
    """Transposes. `order_type` counts the orders of the axes lexicographically."""

    order_type: int = param(0, least=0)

    def __call__(self, weights: Weights, x: Array) -> Array:
        orders = list(itertools.permutations(range(len(mat.axes(x.ndim)))))
        if x.ndim > 1 and self.order_type >= len(orders):
            raise Error(f"needs an input of more axes for order {self.order_type}")
        return x if x.ndim == 1 else x.transpose(orders[self.order_type])


class Flip(Movement, AxisOp, index=107):
    """Reverses the chosen axes."""

    axes: Ints = param(0, ())

    def __call__(self, weights: Weights, x: Array) -> Array:
        chosen = mat.axis_indices(self.axes, x.ndim)
        return jnp.flip(x, [self.layout.axis(axis, x.ndim) for axis in chosen])


class Tile(Movement, index=37):
    """Repeats a blob along one axis, or by `repeats` along the last axes."""

    axis: int = param(0)
    tiles: int = param(1, 1, least=1)
    repeats: Ints = param(2, ())

    def __call__(self, weights: Weights, x: Array) -> Array:
        if not self.repeats:
            along = [x.ndim == 1 or axis == self.axis for axis in range(x.ndim)]
            return jnp.tile(x, [self.tiles if chosen else 1 for chosen in along])
        names = mat.axes(max(x.ndim, len(self.repeats)))
        return jnp.tile(x.reshape(mat.viewed(x.shape, names)), self.repeats)


class Diag(Movement, index=101):
    """NumPy's `diag`: a matrix from a vector, or a diagonal of a matrix."""

    diagonal: int = param(0)

    def __call__(self, weights: Weights, x: Array) -> Array:
        require(x.ndim < 3, "expects a vector or a matrix")
        return jnp.diag(x, self.diagonal)


class ShuffleChannel(Movement, index=52):
    """Interleaves groups of channels, or undoes that."""

    needs = Layout.CHANNELS_LAST

    group: int = param(0, 1, least=1)
    reverse: bool = param(1)

    def __call__(self, weights: Weights, x: Array) -> Array:
        channels = x.shape[-1] if x.ndim > 2 else 1
        if channels % self.group:
            raise Error(f"expects a multiple of {self.group} channels")
        return layers.shuffle_channels(x, channels // self.group if self.reverse else self.group)


class _Blocks(Movement):
    """Mode 0 orders the channels as PyTorch does, and mode 1 as TensorFlow does."""

    needs = Layout.CHANNELS_LAST

    def conform(self, x: Shape) -> Sequence[Shape]:
        return [mat.viewed(x, "chw")]


class PixelShuffle(_Blocks, index=69):
    """Moves channels into blocks of pixels."""

    upscale_factor: int = param(0, 1, least=1)
    mode: int = param(1)

    def __call__(self, weights: Weights, x: Array) -> Array:
        return layers.depth_to_space(x, self.upscale_factor, channel_major=self.mode == 0)


class Reorg(_Blocks, index=55):
    """Moves blocks of pixels into the channels."""

    stride: int = param(0, 1, least=1)
    mode: int = param(1)

    def __call__(self, weights: Weights, x: Array) -> Array:
        return layers.space_to_depth(x, self.stride, channel_major=self.mode == 0)


class YoloV5Focus(_Blocks):
    """The custom layer of YOLOv5 and YOLOX: 2x2 blocks into the channels, column by column."""

    def __call__(self, weights: Weights, x: Array) -> Array:
        columns = layers.space_to_depth(x.swapaxes(0, 1), 2, channel_major=False)
        return columns.swapaxes(0, 1)
