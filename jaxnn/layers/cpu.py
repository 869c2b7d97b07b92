"""What XLA needs in order to run fast on a CPU. `cpu_convolution` and `cpu_pooling` use it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxnn.layers.linear import matmul
from jaxnn.layers.windows import Sizes

CHUNK_CELLS = 2**17
"""The input cells to run at once: more, and the activations fall out of the cache."""
MOST_TAPS = 81
"""Beyond this, an expression with a term for each tap takes too long to compile."""


def in_use() -> bool:
    """Whether computations go to a CPU by default."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(device, "platform", device or jax.default_backend()) == "cpu"


def compiler_options(*, half: bool = False, busy: bool = False) -> dict[str, Any]:
    """Options for an outermost `jit`, which computes in half precision or has a device per core."""
    if not in_use():
        return {}
    # Eigen's convolutions beat YNNPACK's. So do its float32 products, until YNNPACK learns to
    # share a batch of them among cores, and where each device has only one.
    products = half or (jax.__version_info__ >= (0, 11) and not busy)
    kinds = ["REDUCE", "INDIVIDUAL_DOT"][: 1 + products]
    options = {
        "xla_cpu_prefer_vector_width": 512,
        "xla_cpu_experimental_ynn_fusion_type": ",".join(f"LIBRARY_FUSION_TYPE_{x}" for x in kinds),
    }
    return options | ({"xla_disable_hlo_passes": "cpu-parallel-task-assigner"} if busy else {})


def training_options() -> dict[str, Any]:
    """Options for the `jit` of a training step, which is a large program."""
    options = compiler_options(busy=jax.local_device_count() > 1)
    # The older code generator needs a third of the memory, for code as fast. jax 0.12 lacks it.
    older = in_use() and jax.__version_info__ < (0, 11)
    return options | ({"xla_cpu_use_fusion_emitters": False} if older else {})


def unfused(compute: Callable[[], Any]) -> Any:
    """The result, computed apart from what comes before and after it.

    jax 0.10 drops an optimization barrier before it fuses for a CPU, but not a conditional.
    """
    if not in_use():
        return compute()
    traced = jax.jit(compute)  # So that it is traced once.
    zeros = partial(jax.tree.map, jnp.zeros_like, traced.eval_shape())
    return jax.lax.cond(jax.lax.optimization_barrier(jnp.bool(True)), traced, zeros)


def chunk_size(count: int, most: int) -> int:
    """Chunks are equal, since a remainder would be compiled again."""
    return max(n for n in range(1, min(max(most, 1), count) + 1) if count % n == 0)


def in_chunks(function: Callable[[Any], Any], batch: Any, most: int) -> Any:
    """A function of a batch, applied to at most so many samples at a time."""
    count = len(jax.tree.leaves(batch)[0])
    if (size := chunk_size(count, most)) == count:
        return function(batch)
    # Chunks are interleaved, so that a batch that is split among devices has each chunk split.
    chunks = jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]).swapaxes(0, 1), batch)
    results = jax.lax.map(function, chunks)
    return jax.tree.map(lambda y: y.swapaxes(0, 1).reshape(count, *y.shape[2:]), results)


def column_sums(x: Array) -> Array:
    """Over all axes but the last. As a product, since XLA sums such axes one cell at a time."""
    rows = x.reshape(-1, x.shape[-1])
    return matmul(jnp.ones(len(rows), x.dtype), rows) if in_use() else rows.sum(0)


def takes_taps(window: Sizes) -> bool:
    """Whether to write an expression with a term for each cell of the window."""
    return in_use() and math.prod(window) <= MOST_TAPS
