"""Forms of convolution and pooling that XLA runs faster on a CPU, and the rules that choose them.

Each `*_form` function returns one, or None where the `lax` definition is the best. The choice
depends on shapes and on the platform only. All forms take an input that is already padded.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxnn.layers.linear import dense, einsum
from jaxnn.layers.windows import Sizes, taps, unfold

MOST_TAPS = 81
"""Beyond this, an expression with a term for each tap takes too long to compile."""

ConvolutionForm = Callable[[Array, Array, Sizes, Sizes], Array]


def in_use() -> bool:
    """Whether computations go to a CPU by default."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(device, "platform", device or jax.default_backend()) == "cpu"


def compiler_options() -> dict[str, Any]:
    """Options for an outermost `jit`. By default, XLA leaves the widest vector units unused."""
    return {"xla_cpu_prefer_vector_width": 512} if in_use() else {}


def unfused(compute: Callable[[], Any]) -> Any:
    """The result, computed apart from what comes before and after it.

    jax 0.10 drops an optimization barrier before it fuses for a CPU, but not a conditional.
    """
    if not in_use():
        return compute()
    traced = jax.jit(compute)  # So that it is traced once.
    zeros = partial(jax.tree.map, jnp.zeros_like, traced.eval_shape())
    return jax.lax.cond(jax.lax.optimization_barrier(jnp.bool(True)), traced, zeros)


def convolution_form(kernel_shape: Sizes, groups: int) -> ConvolutionForm | None:
    *window, inputs, _ = kernel_shape
    cells = math.prod(window)
    if not in_use() or cells > MOST_TAPS:
        return None
    if groups > 1:
        return _depthwise if inputs == 1 else _grouped
    # With a photo's few channels, XLA's own convolution leaves most of each vector unused.
    return _patch_product if cells == 1 or (inputs <= 4 and cells <= 25) else None


def winograd_tile(output_size: Sizes, inputs: int, outputs: int) -> int | None:
    """The best tile for a dense 3x3 convolution with stride and dilation 1, if Winograd pays."""
    if not in_use() or min(inputs, outputs) < 32:
        return None
    # The transformed kernel is larger, so enough tiles must share the cost of reading it.
    for tile, fewest in ((4, 32), (2, 9)):
        if math.prod(-(-size // tile) for size in output_size) >= fewest:
            return tile
    return None


def pooling_form(window: Sizes) -> Callable[..., Array] | None:
    return _pool_taps if in_use() and math.prod(window) <= MOST_TAPS else None


def _patch_product(x: Array, kernel: Array, stride: Sizes, dilation: Sizes) -> Array:
    patches = jnp.concatenate(list(taps(x, kernel.shape[:-2], stride, dilation)), axis=-1)
    return dense(patches, kernel.reshape(-1, kernel.shape[-1]))


def _depthwise(x: Array, kernel: Array, stride: Sizes, dilation: Sizes) -> Array:
    *window, _, outputs = kernel.shape
    if outputs > x.shape[-1]:
        x = jnp.repeat(x, outputs // x.shape[-1], axis=-1)
    factors = kernel.reshape(-1, outputs)
    return reduce(jnp.add, map(jnp.multiply, taps(x, window, stride, dilation), factors))


def _grouped(x: Array, kernel: Array, stride: Sizes, dilation: Sizes) -> Array:
    *window, inputs, outputs = kernel.shape
    groups = x.shape[-1] // inputs
    patches = unfold(x, window, stride, dilation)
    y = einsum(
        "...tgi,tigo->...go",
        patches.reshape(*patches.shape[:-1], groups, inputs),
        kernel.reshape(-1, inputs, groups, outputs // groups),
    )
    return y.reshape(*y.shape[:-2], outputs)


def _pool_taps(
    x: Array, combine: Callable[[Array, Array], Array], window: Sizes, stride: Sizes
) -> Array:
    return reduce(combine, taps(x, window, stride))
