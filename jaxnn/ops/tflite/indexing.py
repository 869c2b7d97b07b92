"""Operators that pick elements by position or by condition."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnn.errors import Error, require
from jaxnn.layers.shapes import axis_index, broadcast
from jaxnn.ops.tflite.declaration import Broadcasting, Movement, Operator
from jaxnn.ops.tflite.operands import Free, Index, scalar, vector


class SLICE(Movement):
    def compute(self, x: Array, begin: Index, size: Index) -> Array:
        require(begin.shape == (x.ndim,), f"needs a start for each of {x.ndim} axes")
        given = enumerate(vector(size, x.ndim))
        sizes = [x.shape[i] - vector(begin)[i] if n < 0 else n for i, n in given]
        require(all(0 <= n <= whole for n, whole in zip(sizes, x.shape)), f"cannot slice {sizes}")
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
        for i, (first, last, step) in enumerate(zip(*map(vector, (begin, end, strides)))):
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

    def compute(self, x: Array, begin: Index, end: Index, strides: Index) -> Array:
        index = self.index(begin, end, strides)
        taken = [item for item in index if item is not None and item is not ...]
        require(len(taken) <= x.ndim and index.count(...) < 2, "slices more axes than there are")
        require(all(getattr(item, "step", 1) for item in taken), "has a stride of 0")
        try:
            return x[index]
        except IndexError:  # Of sizes, which are NumPy arrays.
            raise Error("takes an element beyond the end of an axis") from None


class DYNAMIC_UPDATE_SLICE(Movement):
    def compute(self, x: Array, update: Array, begin: Index) -> Array:
        fits = update.ndim == x.ndim and all(n <= whole for n, whole in zip(update.shape, x.shape))
        require(fits and begin.shape == (x.ndim,), "needs an update that fits, and its start")
        return lax.dynamic_update_slice(x, update.astype(x.dtype), list(jnp.maximum(begin, 0)))


class GATHER(Movement):
    trained: ClassVar = {0: "weight"}

    axis: int = 0
    batch_dims: int = 0

    def compute(self, x: Array, indices: Index) -> Array:
        shared = self.batch_dims + indices.ndim * (self.batch_dims < 0)
        axis = axis_index(self.axis, x.ndim) - shared
        if min(shared, axis) < 0 or x.shape[:shared] != indices.shape[:shared] or not x.size:
            raise Error(f"has {shared} batch axes, which its inputs do not share")

        def take(x: Array, indices: Array) -> Array:
            return jnp.take(x, indices, axis, mode="clip")

        for _ in range(shared):
            take = jax.vmap(take)
        return take(x, indices)


class GATHER_ND(Movement):
    def compute(self, x: Array, indices: Index) -> Array:
        require(indices.ndim and indices.shape[-1] <= x.ndim, "indexes more axes than there are")
        return jnp.asarray(x)[jnp.unstack(indices, axis=-1)]


class EMBEDDING_LOOKUP(Movement):
    trained: ClassVar = {1: "weight"}

    def compute(self, ids: Index, table: Array) -> Array:
        require(table.ndim and table.size, "needs a table")
        return jnp.take(table, ids, 0, mode="clip")


class HASHTABLE_LOOKUP(Movement):
    only_moves = False
    trained: ClassVar = {2: "weight"}

    def compute(self, wanted: Index, keys: Index, table: Array) -> tuple[Array, Array]:
        fits = wanted.ndim == 1 and keys.size and keys.shape == table.shape[:1]
        require(fits, "needs a list of keys, and a row for each")
        rows = jnp.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        hits = jnp.take(keys, rows) == wanted
        found = jnp.where(jnp.expand_dims(hits, range(1, table.ndim)), jnp.take(table, rows, 0), 0)
        return found, hits.astype(jnp.uint8)


class SELECT_V2(Broadcasting, Movement):
    def compute(self, condition: Free, x: Array, y: Array) -> Array:
        return jnp.where(condition, x, y)


class SELECT(Movement):
    def compute(self, condition: Free, x: Array, y: Array) -> Array:
        condition = jnp.expand_dims(condition, range(condition.ndim, x.ndim))
        broadcast(condition.shape, x.shape, y.shape)
        return jnp.where(condition, x, y)


class ONE_HOT(Operator):
    axis: int = 0

    def compute(self, indices: Index, depth: Index, on: Array, off: Array) -> Array:
        require(scalar(depth) >= 0 and on.size == off.size == 1, "needs a depth and two numbers")
        axis = axis_index(self.axis, indices.ndim + 1)
        return jnp.where(jax.nn.one_hot(indices, scalar(depth), dtype=bool, axis=axis), on, off)
