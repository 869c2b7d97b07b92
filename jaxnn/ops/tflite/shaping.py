"""Operators that give shapes, change them, and join and split arrays."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn import layers
from jaxnn.errors import Error
from jaxnn.layers.padding import check_reflections
from jaxnn.op import Resizing, Weights
from jaxnn.ops.resizing import carrier
from jaxnn.ops.tflite.convolution import per_sample
from jaxnn.ops.tflite.declaration import Fused, Movement, Operator, static
from jaxnn.tensor import Source


def scalar(x: Any) -> int:
    return int(np.ravel(static(x))[0])


class SHAPE(Operator):
    def compute(self, x: Any) -> np.ndarray:
        return np.array(x.shape, np.int32)

    def data_inputs(self, inputs: Sequence[str]) -> Sequence[str]:
        return ()

    def following(
        self, changes: Sequence[Resizing], widths: Sequence[int | None]
    ) -> tuple[Self, Sequence[Resizing]]:
        return self, ()

    def __call__(self, weights: Weights, *inputs: Any) -> Any:
        return self.compute(inputs[0] if inputs else np.empty(self.ins[0].shape, bool))


class BROADCAST_ARGS(Operator):
    def compute(self, a: Array, b: Array) -> np.ndarray:
        return np.array(np.broadcast_shapes(static(a), static(b)), np.int32)


class RESHAPE(Movement):
    new_shape: tuple[int, ...] = ()

    @property
    def _shape_is_operand(self) -> bool:
        return (tensor := self.operand(1)) is not None and len(tensor.shape) == 1

    def compute(self, x: Array, shape: Array | None = None) -> Array:
        return x.reshape(
            static(shape) if self._shape_is_operand else [n for n in self.new_shape if n]
        )

    def following(
        self, changes: Sequence[Resizing], widths: Sequence[int | None]
    ) -> tuple[Self, Sequence[Resizing]]:
        if not (change := changes[0]):
            return self, ()
        if self._shape_is_operand and self.ins[1].source is not Source.STORED:
            return self, [change]
        shape = self.ins[1].values.tolist() if self._shape_is_operand else list(self.new_shape)
        if not (found := carrier(dict(enumerate(shape)), change)):
            return self, [change]
        axis, new = found
        change, shape[axis] = (*change, (shape[axis], new)), new
        op = replace(self, new_shape=tuple(shape))
        if self._shape_is_operand:
            op = op.with_operand(1, data=np.array(shape, self.ins[1].dtype).tobytes())
        return op, [change]


class SQUEEZE(Movement):
    squeeze_dims: tuple[int, ...] = ()

    def compute(self, x: Array) -> Array:
        return jnp.squeeze(x, self.squeeze_dims or None)


class EXPAND_DIMS(Movement):
    def compute(self, x: Array, axis: Array) -> Array:
        return jnp.expand_dims(x, scalar(axis))


class TRANSPOSE(Movement):
    def compute(self, x: Array, order: Array) -> Array:
        return jnp.transpose(x, static(order))


class REVERSE_V2(Movement):
    def compute(self, x: Array, axes: Array) -> Array:
        return jnp.flip(x, static(axes))


class BROADCAST_TO(Movement):
    def compute(self, x: Array, shape: Array) -> Array:
        return jnp.broadcast_to(x, static(shape))


class TILE(Movement):
    def compute(self, x: Array, repeats: Array) -> Array:
        return jnp.tile(x, static(repeats))


class FILL(Movement):
    def compute(self, shape: Array, value: Array) -> Array:
        return jnp.full(static(shape), value)


class ZEROS_LIKE(Operator):
    def compute(self, x: Array) -> Array:
        return jnp.zeros_like(x)


class CONCATENATION(Movement, Fused):
    saturates = False

    axis: int = 0

    def compute(self, *xs: Array) -> Array:
        return jnp.concatenate(xs, self.axis)

    def integers(self, *steps: Array) -> Array:
        """Unlike other movements, this one rescales."""

        def rescaled(x: Array, tensor: Any) -> Array:
            gain = tensor.scale * (1 / self.out.scale)
            product = lax.optimization_barrier((x + tensor.zero_point).astype(jnp.float32) * gain)
            return lax.round(product - np.float32(tensor.zero_point) * gain)

        return self.compute(*map(rescaled, steps, self.ins))


class PACK(Movement):
    axis: int = 0

    def compute(self, *xs: Any) -> Any:
        # Keras packs the sizes of each Reshape, which is not worth compiling.
        on_host = all(isinstance(x, np.ndarray) for x in xs)
        return (np if on_host else jnp).stack(xs, self.axis)


class UNPACK(Movement):
    axis: int = 0

    def compute(self, x: Array) -> tuple[Array, ...]:
        return jnp.unstack(x, axis=self.axis)


class SPLIT(Movement):
    def compute(self, axis: Array, x: Array) -> list[Array]:
        return jnp.split(x, self.num_outputs, scalar(axis))


class SPLIT_V(Movement):
    def compute(self, x: Array, sizes: Array, axis: Array) -> list[Array]:
        given = static(sizes)
        rest = x.shape[scalar(axis)] - sum(given) - 1
        return jnp.split(x, np.cumsum([rest if n < 0 else n for n in given])[:-1], scalar(axis))


class PAD(Movement):
    def compute(self, x: Array, widths: Array, value: Array | None = None) -> Array:
        return layers.pad(x, static(widths), 0 if value is None else value.reshape(()))


class PADV2(PAD):
    pass


class MIRROR_PAD(Movement):
    mode: int = 0

    def compute(self, x: Array, widths: Array) -> Array:
        check_reflections(x, static(widths))
        return jnp.pad(x, static(widths), "symmetric" if self.mode else "reflect")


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
    def compute(self, x: Array, blocks: Array, widths: Array) -> Array:
        x = layers.pad(x, [(0, 0), *static(widths)])
        for axis, block in reversed(list(enumerate(static(blocks), 1))):
            x = jnp.moveaxis(
                x.reshape(*x.shape[:axis], -1, block, *x.shape[axis + 1 :]), axis + 1, 0
            )
            x = lax.collapse(x, 0, 2)
        return x


class BATCH_TO_SPACE_ND(Movement):
    def compute(self, x: Array, blocks: Array, crops: Array) -> Array:
        for axis, block in enumerate(static(blocks), 1):
            x = lax.collapse(
                jnp.moveaxis(x.reshape(block, -1, *x.shape[1:]), 0, axis + 1), axis, axis + 2
            )
        return layers.pad(x, [(0, 0), *((-a, -b) for a, b in static(crops))])
