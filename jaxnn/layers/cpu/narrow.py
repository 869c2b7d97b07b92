"""Convolutions whose factors are int8 or bfloat16, which XLA gives to YNNPACK."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxnn.layers import definitions
from jaxnn.layers.cpu import patches, xla
from jaxnn.layers.definitions import Geometry, Part

_FEW_POSITIONS = 100


def pays(g: Geometry) -> bool:
    """Whether such a product beats one of float32. Short sums are bound by memory."""
    *window, inputs, outputs = g.kernel
    # XLA gives YNNPACK no vectors and no thin convolutions, and its own loops are slow.
    is_taken = max(inputs, outputs) > 16 and min(outputs, math.prod(g.output[:-1])) > 1
    is_long = inputs > xla.FEW_CHANNELS and inputs * math.prod(window) >= 32
    return len(window) == 2 and g.groups == 1 and is_taken and is_long


def of_bytes(x: Array, kernel: Array, g: Geometry) -> Array:
    """From int8 to int32. YNNPACK's convolution is slow to start, and its product is not."""
    if g.window == (1, 1) or (math.prod(g.output[:-1]) <= _FEW_POSITIONS and max(g.window) <= 5):
        return _product(patches.matrix(x, g), kernel, g, jnp.int32)
    return definitions.convolve(g.padded(x), kernel, g.unpadded, Part.OUTPUT)


def of_bfloat16(x: Array, kernel: Array, g: Geometry) -> Array:
    """From float32 to float32. XLA's own conversion and copies of bfloat16 are slow."""
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    rounded = jnp.where(jnp.isnan(x), bits, bits + 0x8000) >> 16  # A NaN could carry over.
    rows = lax.bitcast_convert_type(patches.matrix(rounded.astype(jnp.uint16), g), jnp.bfloat16)
    return _product(rows, kernel.astype(jnp.bfloat16), g, jnp.float32)


def _product(rows: Array, kernel: Array, g: Geometry, dtype: type) -> Array:
    columns = kernel.reshape(-1, kernel.shape[-1])
    return jnp.matmul(rows, columns, preferred_element_type=dtype).reshape(-1, *g.output)
