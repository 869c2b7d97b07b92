"""Operators that pick cells by position or by condition."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnn.errors import Error
from jaxnn.ops.tflite.declaration import Movement, Operator, static
from jaxnn.ops.tflite.shaping import scalar


class SLICE(Movement):
    def compute(self, x: Array, begin: Array, size: Array) -> Array:
        sizes = [x.shape[i] - static(begin)[i] if n < 0 else n for i, n in enumerate(static(size))]
        return lax.dynamic_slice(x, list(begin), sizes)


class STRIDED_SLICE(Movement):
    begin_mask: int = 0
    end_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    shrink_axis_mask: int = 0
    offset: bool = False

    def index(self, begin: Array, end: Array, strides: Array) -> tuple[Any, ...]:
        """As NumPy would write it."""
        items: list[Any] = []
        for i, (first, last, step) in enumerate(zip(*map(static, (begin, end, strides)))):
            if self.ellipsis_mask >> i & 1:
                items.append(...)
            elif self.new_axis_mask >> i & 1:
                items.append(None)
            elif self.shrink_axis_mask >> i & 1:
                items.append(0 if self.begin_mask >> i & 1 else first)
            else:
                stop = None if self.end_mask >> i & 1 else last + first * self.offset
                items.append(slice(None if self.begin_mask >> i & 1 else first, stop, step))
        return tuple(items)

    def compute(self, x: Array, begin: Array, end: Array, strides: Array) -> Array:
        return x[self.index(begin, end, strides)]


class DYNAMIC_UPDATE_SLICE(Movement):
    def compute(self, x: Array, update: Array, begin: Array) -> Array:
        return lax.dynamic_update_slice(x, update, list(jnp.maximum(begin, 0)))


class GATHER(Movement):
    trained: ClassVar = {0: "weight"}

    axis: int = 0
    batch_dims: int = 0

    def compute(self, x: Array, indices: Array) -> Array:
        shared = self.batch_dims + indices.ndim * (self.batch_dims < 0)
        if shared > indices.ndim:
            raise Error(f"has {shared} batch axes, which is more than its indices have")
        axis = self.axis % x.ndim - shared

        def take(x: Array, indices: Array) -> Array:
            return jnp.take(x, indices, axis, mode="clip")

        for _ in range(shared):
            take = jax.vmap(take)
        return take(x, indices)


class GATHER_ND(Movement):
    def compute(self, x: Array, indices: Array) -> Array:
        return jnp.asarray(x)[jnp.unstack(indices, axis=-1)]


class EMBEDDING_LOOKUP(Movement):
    trained: ClassVar = {1: "weight"}

    def compute(self, ids: Array, table: Array) -> Array:
        return jnp.take(table, ids, 0, mode="clip")


class SELECT_V2(Movement):
    def compute(self, condition: Array, x: Array, y: Array) -> Array:
        return jnp.where(condition, x, y)


class SELECT(Movement):
    def compute(self, condition: Array, x: Array, y: Array) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(condition.ndim, x.ndim)), x, y)


class ONE_HOT(Operator):
    axis: int = 0

    def compute(self, indices: Array, depth: Array, on: Array, off: Array) -> Array:
        return jnp.where(
            jax.nn.one_hot(indices, scalar(depth), dtype=bool, axis=self.axis), on, off
        )
