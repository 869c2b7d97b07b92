"""Attention over arrays of shape `(heads, length, size)`."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxnn.errors import Error, require
from jaxnn.layers.arithmetic import floating
from jaxnn.layers.linear import Product, matmul
from jaxnn.layers.shapes import check_broadcasts_to, expect


def attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    *,
    scale: float,
    product: Product = matmul,
) -> Array:
    """Scaled dot-product attention. Neighbouring query heads may share a key and a value head.

    Args:
        query: `(heads, queries, size)`.
        key: `(heads or fewer, keys, size)`.
        value: `(heads or fewer, keys, out)`.
        mask: Added to the scores, `(heads, queries, keys)`.

    >>> attention(jnp.ones((4, 3, 8)), jnp.ones((2, 5, 8)), jnp.ones((2, 5, 6)), scale=1.0).shape
    (4, 3, 6)
    """
    expect("query", query, "heads", "queries", "size")
    heads, queries, size = query.shape
    expect("key", key, "heads", "keys", size)
    expect("value", value, *key.shape[:2], "out")
    require(heads % len(key) == 0, f"cannot share {len(key)} heads of keys among {heads}")
    scores = product(floating(query).reshape(len(key), -1, size) * scale, key.mT)
    if mask is not None:
        check_broadcasts_to(mask.shape, (heads, queries, key.shape[1]))
        scores = (scores.reshape(heads, queries, -1) + mask).reshape(scores.shape)
    return product(jax.nn.softmax(scores), value).reshape(heads, queries, -1)


def rotary_embedding(x: Array, cos: Array, sin: Array, *, interleaved: bool = False) -> Array:
    """Rotates pairs of features: neighbours, or one from each half of the last axis.

    `x` is `(heads, length, size)`.
    `cos` and `sin` are `(length, size / 2)`, or `(length, size)` to give each half its own.

    >>> rotary_embedding(jnp.array([[[1.0, 2.0]]]), jnp.zeros((1, 1)), jnp.ones((1, 1))).tolist()
    [[[-2.0, 1.0]]]
    """
    x, half = floating(x), x.shape[-1] // 2
    if x.shape[-1] % 2 or cos.shape != sin.shape or cos.shape[-1] < half:
        raise Error(f"cannot rotate {x.shape} by cosines {cos.shape} and sines {sin.shape}")
    check_broadcasts_to(cos.shape[:-1], x.shape[:-1])
    if interleaved:
        a, b, cos, sin = x[..., ::2], x[..., 1::2], cos[..., :half], sin[..., :half]
        return jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=-1).reshape(x.shape)
    if cos.shape[-1] != x.shape[-1]:
        cos, sin = jnp.tile(cos[..., :half], 2), jnp.tile(sin[..., :half], 2)
    return x * cos + jnp.concatenate([-x[..., half:], x[..., :half]], axis=-1) * sin
