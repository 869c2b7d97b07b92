"""Operators that give shapes, change them, and join and split arrays."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn import layers
from jaxnn.core import Weights
from jaxnn.errors import Error, Limit, require
from jaxnn.layers.padding import check_reflections
from jaxnn.layers.shapes import axis_index, broadcast, check_broadcasts_to, resolved
from jaxnn.ops.tflite.convolution import per_sample
from jaxnn.ops.tflite.declaration import Fused, Movement, Operator
from jaxnn.ops.tflite.operands import Free, Index, pairs, scalar, sizes, static, vector


class SHAPE(Operator):
    gives_data = False

    def compute(self, x: Free) -> np.ndarray:
        return np.array(x.shape, np.int32)

    def __call__(self, weights: Weights, *inputs: Any) -> Any:
        return self.compute(inputs[0] if inputs else np.empty(self.ins[0].shape, bool))  # type: ignore[arg-type]


class RANK(SHAPE):
    def compute(self, x: Free) -> np.ndarray:
        return np.array(x.ndim, np.int32)


class RANGE(Operator):
    def compute(self, start: Array, limit: Array, delta: Array) -> np.ndarray:
        require(start.size == limit.size == delta.size == 1, "needs three numbers")
        first, end, step = (static(x).reshape(()) for x in (start, limit, delta))
        steps = np.divide(end - first, step) if step else -1
        require(0 <= steps < np.inf, "needs a step from its start toward its limit")
        Limit.AXIS.check(count := math.ceil(steps))
        # LiteRT adds the steps up one by one.
        return np.append(first, np.full(count, step)).cumsum(dtype=first.dtype)[:count]


class BROADCAST_ARGS(Operator):
    def compute(self, a: Index, b: Index) -> np.ndarray:
        return np.array(broadcast(sizes(a), sizes(b)), np.int32)


class RESHAPE(Movement):
    new_shape: tuple[int, ...] = ()

    @property
    def shape_is_operand(self) -> bool:
        return (tensor := self.operand(1)) is not None and len(tensor.shape) == 1

    def compute(self, x: Array, shape: Index | None = None) -> Array:
        wanted = vector(shape) if self.shape_is_operand else [n for n in self.new_shape if n]
        return x.reshape(resolved(wanted, x.size))


class SQUEEZE(Movement):
    squeeze_dims: tuple[int, ...] = ()

    def compute(self, x: Array) -> Array:
        axes = {axis_index(axis, x.ndim) for axis in self.squeeze_dims}
        require(all(x.shape[axis] == 1 for axis in axes), "can only remove axes of size 1")
        return jnp.squeeze(x, tuple(axes) or None)


class EXPAND_DIMS(Movement):
    def compute(self, x: Array, axis: Index) -> Array:
        return jnp.expand_dims(x, axis_index(scalar(axis), x.ndim + 1))


class TRANSPOSE(Movement):
    def compute(self, x: Array, order: Index) -> Array:
        axes = [axis_index(axis, x.ndim) for axis in vector(order, x.ndim)]
        require(len(set(axes)) == x.ndim, "names an axis twice")
        return jnp.transpose(x, axes)


class REVERSE_V2(Movement):
    def compute(self, x: Array, axes: Index) -> Array:
        return jnp.flip(x, sorted({axis_index(axis, x.ndim) for axis in vector(axes)}))


class REVERSE_SEQUENCE(Movement):
    seq_dim: int = 0
    batch_dim: int = 0

    def compute(self, x: Array, lengths: Index) -> Array:
        time, batch = (axis_index(axis, x.ndim) for axis in (self.seq_dim, self.batch_dim))
        require(time != batch and lengths.shape == (x.shape[batch],), "needs a length for each row")
        steps = lax.broadcasted_iota(np.int32, x.shape, time)
        ends = jnp.expand_dims(lengths, [axis for axis in range(x.ndim) if axis != batch])
        return jnp.take_along_axis(
            x, jnp.where(steps < ends, ends - 1 - steps, steps), time, "clip"
        )


class BROADCAST_TO(Movement):
    def compute(self, x: Array, shape: Index) -> Array:
        check_broadcasts_to(x.shape, sizes(shape))
        return jnp.broadcast_to(x, sizes(shape))


class TILE(Movement):
    def compute(self, x: Array, repeats: Index) -> Array:
        return jnp.tile(x, sizes(repeats))


class FILL(Movement):
    def compute(self, shape: Index, value: Array) -> Array:
        check_broadcasts_to(value.shape, sizes(shape))
        return jnp.full(sizes(shape), value)


class ZEROS_LIKE(Operator):
    def compute(self, x: Array) -> Array:
        return jnp.zeros_like(x)


class CONCATENATION(Movement, Fused):
    saturates = False

    axis: int = 0

    def check_shapes(self, *xs: Array) -> None:
        axis = axis_index(self.axis, min((x.ndim for x in xs), default=0))
        others = {x.shape[:axis] + x.shape[axis + 1 :] for x in xs}
        alike = len(others) == len({x.ndim for x in xs}) == 1
        require(alike, f"needs shapes that differ in axis {axis} only")

    def compute(self, *xs: Array) -> Array:
        return jnp.concatenate(xs, self.axis)

    def integers(self, *centered: Array) -> Array:
        """Unlike other movements, this one rescales."""

        def rescaled(x: Array, tensor: Any) -> Array:
            gain = tensor.scale * (1 / self.out.scale)
            product = lax.optimization_barrier((x + tensor.zero_point).astype(jnp.float32) * gain)
            return lax.round(product - np.float32(tensor.zero_point) * gain)

        return self.compute(*map(rescaled, centered, self.ins))


class PACK(Movement):
    axis: int = 0

    def compute(self, *xs: Array) -> Any:
        require(len({x.shape for x in xs}) == 1, "needs inputs of one shape")
        # Keras packs the sizes of each Reshape, which is not worth compiling.
        on_host = all(isinstance(x, np.ndarray) for x in xs)
        return (np if on_host else jnp).stack(xs, axis_index(self.axis, xs[0].ndim + 1))


class UNPACK(Movement):
    axis: int = 0

    def compute(self, x: Array) -> tuple[Array, ...]:
        return jnp.unstack(x, axis=axis_index(self.axis, x.ndim))


class SPLIT(Movement):
    def compute(self, axis: Index, x: Array) -> list[Array]:
        along = axis_index(scalar(axis), x.ndim)
        require(
            x.shape[along] % self.num_outputs == 0, f"cannot make {self.num_outputs} equal parts"
        )
        return jnp.split(x, self.num_outputs, along)


class SPLIT_V(Movement):
    def compute(self, x: Array, lengths: Index, axis: Index) -> list[Array]:
        given, along = vector(lengths), axis_index(scalar(axis), x.ndim)
        parts = [x.shape[along] - sum(given) - 1 if n == -1 else n for n in given]
        require(
            parts and min(parts) >= 0 and sum(parts) == x.shape[along], f"cannot split into {given}"
        )
        return jnp.split(x, np.cumsum(parts)[:-1], along)


class PAD(Movement):
    def compute(self, x: Array, widths: Index, value: Array | None = None) -> Array:
        require(value is None or value.size == 1, "needs one number to pad with")
        return layers.pad(x, pairs(widths, x.ndim), 0 if value is None else value.reshape(()))


class PADV2(PAD):
    pass


class MIRROR_PAD(Movement):
    mode: int = 0

    def compute(self, x: Array, widths: Index) -> Array:
        check_reflections(x, padding := pairs(widths, x.ndim))
        require(
            x.size and np.min(widths, initial=0) >= 0, "needs elements, and widths of 0 or more"
        )
        return jnp.pad(x, padding, "symmetric" if self.mode else "reflect")


class SPACE_TO_DEPTH(Movement):
    block_size: int = 0

    def check(self) -> None:
        super().check()
        if self.block_size < 1:
            raise Error("needs a positive block size")

    def compute(self, x: Array) -> Array:
        return per_sample(
            lambda x: layers.space_to_depth(x, self.block_size, channel_major=False), x
        )


class DEPTH_TO_SPACE(SPACE_TO_DEPTH):
    def compute(self, x: Array) -> Array:
        return per_sample(
            lambda x: layers.depth_to_space(x, self.block_size, channel_major=False), x
        )


class SPACE_TO_BATCH_ND(Movement):
    def compute(self, x: Array, blocks: Index, widths: Index) -> Array:
        x = layers.pad(x, [(0, 0), *pairs(widths, blocks.size)])
        for axis, block in reversed(list(enumerate(vector(blocks), 1))):
            require(block > 0 and x.shape[axis] % block == 0, f"needs whole blocks of {block}")
            x = jnp.moveaxis(
                x.reshape(*x.shape[:axis], -1, block, *x.shape[axis + 1 :]), axis + 1, 0
            )
            x = lax.collapse(x, 0, 2)
        return x


class BATCH_TO_SPACE_ND(Movement):
    def compute(self, x: Array, blocks: Index, crops: Index) -> Array:
        for axis, block in enumerate(vector(blocks), 1):
            fits = block > 0 and axis < x.ndim and len(x) % block == 0
            require(fits, f"needs a batch of whole blocks of {block}")
            x = lax.collapse(
                jnp.moveaxis(x.reshape(block, -1, *x.shape[1:]), 0, axis + 1), axis, axis + 2
            )
        return layers.pad(x, [(0, 0), *((-a, -b) for a, b in pairs(crops, blocks.size))])
