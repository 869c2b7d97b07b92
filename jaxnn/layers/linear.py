"""Products. They ask for full precision, since a GPU would round float32 to TF32."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxnn.layers.arithmetic import floating

Product = Callable[[Array, Any], Array]
"""A matrix product, such as one that first quantises its factors."""

PRECISION = lax.Precision.HIGHEST

matmul = partial(jnp.matmul, precision=PRECISION)
einsum = partial(jnp.einsum, precision=PRECISION)


def row_product(x: Array, kernel: Array) -> Array:
    """The product of each row with a matrix. Unlike `dense`, it keeps integers."""
    return matmul(x.reshape(-1, x.shape[-1]), kernel).reshape(*x.shape[:-1], kernel.shape[1])


def dense(x: Array, kernel: Array, bias: Array | None = None) -> Array:
    """`(..., in)` to `(..., out)`, with a kernel `(in, out)`."""
    y = row_product(floating(x), kernel)
    return y if bias is None else y + bias


def scale(x: Array, factor: Array | None, bias: Array | None = None) -> Array:
    """`x * factor + bias`, leaving out what is None."""
    y = floating(x) if factor is None else floating(x) * factor
    return y if bias is None else y + bias


def embed(ids: Array, table: Array, bias: Array | None = None) -> Array:
    """The rows of `table` with the given indices, which are clamped to it."""
    rows = jnp.asarray(table)[jnp.clip(ids.astype(jnp.int32), 0, len(table) - 1)]
    return rows if bias is None else floating(rows) + bias
