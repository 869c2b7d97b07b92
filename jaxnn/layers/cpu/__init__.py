"""The choice between a CPU form and the `lax` definition, which is made here and nowhere else."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxnn.layers import definitions
from jaxnn.layers.cpu import convolution, narrow, patches, pooling, xla
from jaxnn.layers.cpu.primitive import primitive
from jaxnn.layers.definitions import Geometry, Part
from jaxnn.layers.shapes import Shape

CHUNK_ELEMENTS = 2**17
"""The input elements to run at once. With more, the activations fall out of the cache."""

_switched_off = jax.make_user_context(False)  # It is part of `jit`'s cache key.
_in_bfloat16 = jax.make_user_context(False)
_convolve = primitive("convolution", convolution.form)
_once = jax.custom_jvp(xla.stored)
_once.defjvp(lambda primals, tangents: (*primals, *tangents))  # A gradient keeps its blobs anyway.


def disabled() -> AbstractContextManager[Any]:
    """Within it, this thread traces every layer as its `lax` definition, as for a GPU."""
    return _switched_off(True)


def bfloat16_products(*, enabled: bool = True) -> AbstractContextManager[Any]:
    """Within it, wide convolutions of float32 round their factors to bfloat16.

    That is faster than blobs of bfloat16, which XLA rounds in software after every operation.
    """
    return _in_bfloat16(enabled)


def in_use() -> bool:
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    platform = getattr(device, "platform", device or jax.default_backend())
    return platform == "cpu" and not _switched_off.value


def convolve(a: Array, b: Array, geometry: Geometry, part: Part) -> Array:
    if a.dtype == jnp.int8:
        return narrow.of_bytes(a, b, geometry)
    if a.dtype == jnp.float32 and suits_halves(geometry):
        geometry = replace(geometry, in_bfloat16=True)
    is_fast = in_use() and jnp.issubdtype(a.dtype, jnp.floating)
    return (_convolve if is_fast else definitions.convolve)(a, b, geometry, part)


def suits_bytes(geometry: Geometry) -> bool:
    """Whether to keep the kernel of an integer convolution in int8."""
    return in_use() and narrow.pays(geometry)


def suits_halves(geometry: Geometry) -> bool:
    """Whether to multiply in bfloat16, which only happens within `bfloat16_products`."""
    is_wanted = in_use() and _in_bfloat16.value
    return is_wanted and narrow.pays(geometry) and patches.are_small(geometry)


def winograd_tile(geometry: Geometry) -> int | None:
    """The tile for which to transform a fixed kernel in advance, if that pays."""
    return convolution.winograd_tile(geometry) if in_use() else None


def reduce_windows(x: Array, combine: Callable[..., Array], window: Shape, stride: Shape) -> Array:
    if in_use() and max(window) <= xla.MOST_TAPS:
        return pooling.reduce_windows(x, combine, window, stride)
    return definitions.reduce_windows(x, combine, window, stride)


def clip(x: Array, low: float, high: float | None) -> Array:
    """A choice is one instruction, and keeps NaN too. XLA's `maximum` needs three for that."""
    if not in_use():
        return jnp.clip(x, low, high)
    x = jnp.where(x < low, low, x)
    return x if high is None else jnp.where(x > high, high, x)


def column_sums(rows: Array) -> Array:
    return xla.column_sums(rows) if in_use() else rows.sum(0)


def column_any(rows: Array) -> Array:
    """XLA reduces a leading axis one element at a time, so whole rows are combined instead."""
    is_short = in_use() and len(rows) <= xla.MOST_TAPS
    return reduce(jnp.logical_or, list(rows)) if is_short else rows.any(0)


def stored(arrays: xla.Tree) -> xla.Tree:
    """The same arrays, which XLA must write to memory and cannot fuse with what reads them."""
    return xla.stored(arrays) if in_use() else arrays


def computed_once(x: Any) -> Any:
    """For a blob that several layers read, which XLA would compute again within each of them."""
    is_traced = isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.floating)
    return _once(x) if in_use() and is_traced else x


def one_at_a_time(loop: Callable[..., Any]) -> Callable[..., Any]:
    """Under `vmap`, each sample would copy its loop's state for as long as any other goes on."""
    return jax.custom_batching.sequential_vmap(loop) if in_use() else loop


def samples_at_once(batch: Any) -> int:
    """How many samples of a batch to compute together, so as to stay in the cache."""
    arrays = jax.tree.leaves(batch)
    elements = sum(math.prod(x.shape[1:]) for x in arrays)
    return CHUNK_ELEMENTS // elements if in_use() else arrays[0].shape[0]


def compiler_options(*, narrow: bool = False, busy: bool = False) -> dict[str, Any]:
    return xla.compiler_options(narrow=narrow, busy=busy) if in_use() else {}


def training_options() -> dict[str, Any]:
    return compiler_options(busy=jax.local_device_count() > 1)
