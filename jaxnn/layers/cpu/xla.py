"""What XLA needs in order to run fast on a CPU."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata

from jaxnn.layers.linear import matmul

Tree = TypeVar("Tree")

FEW_CHANNELS = 4
"""With so few channels, as in a photo, XLA's own convolution leaves most of a vector unused."""
MOST_TAPS = 81
"""Beyond this, an expression with a term for each tap takes too long to compile."""


def compiler_options(*, narrow: bool, busy: bool) -> dict[str, Any]:
    """For an outermost `jit`, which may multiply int8 or half floats, or have a device per core."""
    kinds = ["REDUCE"]
    # Eigen's convolutions beat YNNPACK's. So do its float32 products, until YNNPACK learns to
    # share a batch of them among cores, and where each device has only one.
    if narrow or (jax.__version_info__ >= (0, 11) and not busy):
        kinds.append("INDIVIDUAL_DOT")
    if narrow:
        kinds.append("INDIVIDUAL_CONVOLUTION")
    options = {
        "xla_cpu_prefer_vector_width": 512,
        "xla_cpu_experimental_ynn_fusion_type": ",".join(f"LIBRARY_FUSION_TYPE_{x}" for x in kinds),
    }
    return options | ({"xla_disable_hlo_passes": "cpu-parallel-task-assigner"} if busy else {})


def quick_options() -> dict[str, Any]:
    """For a program that runs once. The older code generator is quicker, but jax 0.12 lacks it."""
    older = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    return {"xla_backend_optimization_level": 0, **older}


_identity = jax.jit(jax.lax.optimization_barrier)


def stored(arrays: Tree) -> Tree:
    """Written to memory once, and not computed again within each loop that reads it.

    They pass through a call that XLA may not inline: jax 0.10 drops a barrier before it fuses.
    """
    return set_xla_metadata(_identity(arrays), inlineable="false")


def after(x: Array, other: Array) -> Array:
    """`x`, once the other is computed. Else XLA would expand it early, and hold the result."""
    return stored((x, other))[0]


def product(a: Array, b: Array) -> Array:
    """XLA multiplies in bfloat16 only for a float32 result. Else it widens both factors first."""
    wide = jnp.promote_types(a.dtype, jnp.float32)
    return matmul(a, b, preferred_element_type=wide).astype(a.dtype)


def column_sums(x: Array) -> Array:
    """Over all axes but the last. As a product, since XLA sums such axes one element at a time."""
    rows = x.reshape(-1, x.shape[-1])
    return matmul(jnp.ones(len(rows), x.dtype), rows)


def chunk_size(count: int, most: int) -> int:
    """Chunks are equal, since a remainder would be compiled again."""
    return max(n for n in range(1, min(max(most, 1), count) + 1) if count % n == 0)


def in_chunks(function: Callable[[Any], Any], batch: Any, most: int) -> Any:
    """A function of a batch, applied to at most so many samples at a time."""
    count = jax.tree.leaves(batch)[0].shape[0]
    if jax.export.is_symbolic_dim(count) or (size := chunk_size(count, most)) == count:
        return function(batch)
    # Chunks are interleaved, so that a batch that is split among devices has each chunk split.
    chunks = jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]).swapaxes(0, 1), batch)
    results = jax.lax.map(function, chunks)
    return jax.tree.map(lambda y: y.swapaxes(0, 1).reshape(count, *y.shape[2:]), results)
