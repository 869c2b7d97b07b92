"""Data parallelism: every device has all the weights, and a part of each batch."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxnn.errors import Error

Tree = TypeVar("Tree")


def _sharding(*axes: str) -> NamedSharding:
    return NamedSharding(Mesh(jax.devices(), "batch"), PartitionSpec(*axes))


def replicated(tree: Tree) -> Tree:
    """In buffers of its own, which a step may be given to overwrite."""
    return jax.device_put(tree, _sharding(), may_alias=False)


def jit(function: Callable[..., Any], options: dict[str, Any], **more: Any) -> Any:
    """With compiler options. Every device gets all of the results."""
    return jax.jit(function, out_shardings=_sharding(), compiler_options=options, **more)


def one_copy(tree: Tree) -> Tree:
    """Of replicated arrays, which it keeps alive on only one device."""
    return jax.tree.map(lambda x: x.addressable_data(0), tree)


def local(tree: Tree) -> Tree:
    """Ordinary arrays of this process, from replicated ones."""
    return jax.tree.map(_uncommitted, one_copy(tree))


def _uncommitted(x: jax.Array) -> jax.Array:
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(
            _uncommitted(jax.random.key_data(x)), impl=jax.random.key_impl(x)
        )
    return jax.device_put(np.asarray(x))


def on_each_part(function: Callable[..., tuple[Any, Any]], batch: Any) -> Callable[..., Any]:
    """Runs a function of two trees and a batch on each device, and averages its second result."""
    arrays = jax.tree.leaves(batch)
    if len({np.shape(x)[:1] for x in arrays}) != 1 or not np.ndim(arrays[0]):
        raise Error("to be taken in chunks, all arrays of a batch need the same leading axis")
    if jax.device_count() == 1 or len(arrays[0]) % jax.device_count():
        return function

    def averaged(*arguments: Any) -> tuple[Any, Any]:
        same, means = function(*arguments)
        return same, jax.lax.pmean(means, "batch")

    whole, split = PartitionSpec(), _sharding("batch")
    return jax.shard_map(
        averaged,
        mesh=split.mesh,
        in_specs=(whole, whole, split.spec),
        out_specs=whole,
        check_vma=False,
    )


def sharded(batch: Any) -> Any:
    """This process's part of a batch, as a part of the global one."""

    def place(x: Any) -> Any:
        if np.ndim(x) and len(x) % jax.local_device_count() == 0:
            return jax.make_array_from_process_local_data(_sharding("batch"), x)
        if np.ndim(x) and jax.process_count() > 1:
            raise Error(f"cannot split {len(x)} samples over {jax.local_device_count()} devices")
        return replicated(x)  # An odd last batch: each device computes all of it.

    return jax.tree.map(place, batch)
