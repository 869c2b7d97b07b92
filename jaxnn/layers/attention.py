"""Attention over arrays of shape `(heads, length, size)`."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxnn.errors import Error
from jaxnn.layers.arithmetic import floating
from jaxnn.layers.linear import Product, matmul
from jaxnn.layers.shapes import check_broadcasts_to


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

    `mask` is added to the scores, `(heads, queries, keys)`.
    """
    heads, queries, size = query.shape
    if heads % len(key) or key.shape[-1] != size or key.shape[:2] != value.shape[:2]:
        raise Error(
            f"cannot attend with {query.shape} to keys {key.shape} and values {value.shape}"
        )
    scores = product(floating(query).reshape(len(key), -1, size) * scale, key.mT)
    if mask is not None:
        check_broadcasts_to(mask.shape, (heads, queries, key.shape[1]))
        scores = (scores.reshape(heads, queries, -1) + mask).reshape(scores.shape)
    return product(jax.nn.softmax(scores), value).reshape(heads, queries, -1)


def rotary_embedding(x: Array, cos: Array, sin: Array, *, interleaved: bool = False) -> Array:
    """Rotates pairs of features: neighbours, or one from each half of the last axis.

    `cos` and `sin` are `(length, size / 2)`, or `(length, size)` to give each half its own.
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
