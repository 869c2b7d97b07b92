"""Data parallelism: every device has all the weights, and a part of each batch."""

from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxnn.errors import Error

Tree = TypeVar("Tree")


def _sharding(*axes: str) -> NamedSharding:
    return NamedSharding(Mesh(jax.devices(), "batch"), PartitionSpec(*axes))


def replicated(tree: Tree) -> Tree:
    return jax.device_put(tree, _sharding())


def local(tree: Tree) -> Tree:
    """Ordinary arrays of this process, from replicated ones."""
    return jax.tree.map(lambda x: _uncommitted(x.addressable_data(0)), tree)


def _uncommitted(x: jax.Array) -> jax.Array:
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(
            _uncommitted(jax.random.key_data(x)), impl=jax.random.key_impl(x)
        )
    return jax.device_put(np.asarray(x))


def sharded(batch: Any) -> Any:
    """This process's part of a batch, as a part of the global one."""

    def place(x: Any) -> Any:
        if np.ndim(x) and len(x) % jax.local_device_count() == 0:
            return jax.make_array_from_process_local_data(_sharding("batch"), x)
        if np.ndim(x) and jax.process_count() > 1:
            raise Error(f"cannot split {len(x)} samples over {jax.local_device_count()} devices")
        return replicated(x)  # An odd last batch: each device computes all of it.

    return jax.tree.map(place, batch)
