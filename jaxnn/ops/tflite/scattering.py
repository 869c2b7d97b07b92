"""Operators that put elements at given positions, or combine those that have the same."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.errors import Limit, require
from jaxnn.layers.arithmetic import divide, sqrt
from jaxnn.ops.tflite.declaration import Movement, Operator
from jaxnn.ops.tflite.operands import Index, Real, scalar, sizes, static


def _filled(shape: Any, value: Any) -> Array:
    Limit.CELLS.check(math.prod(shape))
    return jnp.full(shape, value)


class SCATTER_ND(Operator):
    def compute(self, indices: Index, updates: Array, shape: Index) -> Array:
        size = sizes(shape)
        require(indices.ndim and indices.shape[-1] <= len(size), "indexes more axes than there are")
        fits = updates.shape == (*indices.shape[:-1], *size[indices.shape[-1] :])
        require(fits, "needs an update for each index")
        return _filled(size, updates.dtype.type(0)).at[jnp.unstack(indices, axis=-1)].add(updates)


class SPARSE_TO_DENSE(Movement):
    def compute(self, indices: Index, shape: Index, values: Array, default: Array) -> Array:
        size = sizes(shape)
        fits = indices.ndim < 3 and (indices.shape[1:] or (1,)) == (len(size),)
        require(fits and default.size == 1, "needs an index along each axis, and one default")
        rows = indices.reshape(-1, len(size))
        require(values.shape in ((), (len(rows),)), "needs one value, or one for each index")
        return _filled(size, default.reshape(())).at[jnp.unstack(rows, axis=-1)].set(values)


class UNSORTED_SEGMENT_SUM(Operator):
    """An element with a negative id is left out."""

    function: ClassVar[Callable[..., Array]] = jax.ops.segment_sum

    def compute(self, x: Array, ids: Index, count: Index) -> Array:
        require(x.shape[: ids.ndim] == ids.shape and scalar(count) >= 0, "needs an id for each row")
        rows = x.reshape(ids.size, *x.shape[ids.ndim :])
        Limit.CELLS.check(scalar(count) * math.prod(rows.shape[1:]))
        return type(self).function(jnp.asarray(rows), ids.ravel(), scalar(count))


class UNSORTED_SEGMENT_MAX(UNSORTED_SEGMENT_SUM):
    function, saturates = jax.ops.segment_max, True


class UNSORTED_SEGMENT_MIN(UNSORTED_SEGMENT_SUM):
    function, saturates = jax.ops.segment_min, True


class UNSORTED_SEGMENT_PROD(UNSORTED_SEGMENT_SUM):
    def compute(self, x: Array, ids: Index, count: Index) -> Array:
        """JAX's own product of segments has no gradient where ids repeat."""
        total = super().compute(x, ids, count)
        rows = x.reshape(ids.size, *total.shape[1:])
        chosen = jnp.arange(len(total))[:, None] == ids.ravel()
        return jnp.where(jnp.expand_dims(chosen, range(2, rows.ndim + 1)), rows, 1).prod(1, x.dtype)


class SEGMENT_SUM(UNSORTED_SEGMENT_SUM):
    """Its ids decide its shape, so they must be stored."""

    def compute(self, x: Array, ids: Index) -> Array:  # type: ignore[override]
        return super().compute(x, ids, np.array(static(ids).max(initial=-1) + 1))  # type: ignore[arg-type]


class EMBEDDING_LOOKUP_SPARSE(Operator):
    trained: ClassVar = {4: "weight"}

    combiner: int = 0
    """The sum, the mean, or the sum over the root of the squared weights."""

    def compute(
        self, ids: Index, indices: Index, shape: Index, factors: Real, table: Real
    ) -> Array:
        size = sizes(shape)
        fits = size and indices.shape == (ids.size, len(size)) and ids.ndim == 1
        require(
            fits and factors.shape == ids.shape and table.size and table.ndim > 1,
            "has inputs that do not fit",
        )
        places = jnp.unstack(indices[:, :-1], axis=-1)
        factors = jnp.expand_dims(factors, range(1, table.ndim))

        def summed(x: Array) -> Array:
            return (
                _filled((*size[:-1], *x.shape[1:]), 0.0).at[places].add(x if places else x.sum(0))
            )

        y = summed(jnp.take(table, ids, 0, mode="clip") * factors)
        if not self.combiner:
            return y
        total = summed(factors) if self.combiner == 1 else sqrt(summed(factors**2))
        return divide(y, jnp.where(summed(jnp.ones_like(factors)) > 0, total, 1))


class MATRIX_SET_DIAG(Movement):
    def compute(self, x: Array, diagonal: Array) -> Array:
        fits = x.ndim > 1 and diagonal.shape == (*x.shape[:-2], min(x.shape[-2:]))
        require(fits, "needs matrices, and a diagonal for each")
        places = np.arange(diagonal.shape[-1])
        return jnp.asarray(x).at[..., places, places].set(diagonal)


class MATRIX_DIAG(Operator):
    def compute(self, x: Array) -> Array:
        require(x.ndim, "needs an axis")
        return jnp.where(np.eye(x.shape[-1], dtype=bool), x[..., None], 0).astype(x.dtype)
