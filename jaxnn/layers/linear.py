"""Products. They ask for full precision, since a GPU would round float32 to TF32."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxnn.layers.arithmetic import biased, floating
from jaxnn.layers.shapes import expect, expect_per_channel

Product = Callable[[Array, Any], Array]
"""A matrix product, such as one that first quantises its factors."""

PRECISION = lax.Precision.HIGHEST

matmul = partial(jnp.matmul, precision=PRECISION)
einsum = partial(jnp.einsum, precision=PRECISION)


def row_product(x: Array, kernel: Array) -> Array:
    """The product of each row with a matrix. Unlike `dense`, it keeps integers."""
    return matmul(x.reshape(-1, x.shape[-1]), kernel).reshape(*x.shape[:-1], kernel.shape[1])


def dense(x: Array, kernel: Array, bias: Array | None = None) -> Array:
    """`(..., in)` to `(..., out)`, with a kernel `(in, out)` and a bias `(out,)`.

    >>> dense(jnp.ones((5, 3)), jnp.ones((3, 2))).shape
    (5, 2)
    """
    expect("kernel", kernel, "in", "out")
    expect("x", x, "...", len(kernel))
    expect_per_channel(kernel.shape[1:], bias=bias)
    y = row_product(floating(x), kernel)
    return biased(y, bias)


def scale(x: Array, factor: Array | None, bias: Array | None = None) -> Array:
    """ncnn's Scale: `x * factor + bias`, leaving out what is None.

    `x` is `(..., channels)`, and the others are `(channels,)`.

    >>> scale(jnp.ones((1, 2)), jnp.array([2.0, 3.0]), jnp.array([0.0, 1.0])).tolist()
    [[2.0, 4.0]]
    """
    expect_per_channel(jnp.shape(x), factor=factor, bias=bias)
    y = floating(x) if factor is None else floating(x) * factor
    return biased(y, bias)


def embed(ids: Array, table: Array, bias: Array | None = None) -> Array:
    """The rows of `table`, `(rows, size)`, at `ids`, which are clamped to it: `(*ids.shape, size)`.

    >>> embed(jnp.array([1, 9]), jnp.arange(6.0).reshape(3, 2)).tolist()
    [[2.0, 3.0], [4.0, 5.0]]
    """
    expect_per_channel(jnp.shape(table)[1:], bias=bias)
    rows = jnp.asarray(table)[jnp.clip(ids.astype(jnp.int32), 0, len(table) - 1)]
    return rows if bias is None else biased(floating(rows), bias)
