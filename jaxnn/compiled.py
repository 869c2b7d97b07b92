"""The fastest way to run fixed weights."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxnn import calling
from jaxnn.errors import Error, located
from jaxnn.execute import Feeds, execute, infer_shapes
from jaxnn.graph import Graph
from jaxnn.layers import cpu
from jaxnn.op import NetWeights
from jaxnn.passes.cut import cut
from jaxnn.passes.prepare import Preparer

_CHUNK_CELLS = 2**17
"""On a CPU, the input cells to run at once: more, and the activations fall out of the cache."""


class Compiled:
    """A function of a net's inputs. It compiles once for each set of input shapes."""

    def __init__(
        self,
        graph: Graph,
        weights: NetWeights,
        *,
        batched: bool,
        dtype: DTypeLike | None,
        outputs: Sequence[str],
    ) -> None:
        if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
            raise Error(f"computes in a float type, such as jnp.bfloat16, not in {dtype}")
        if dtype is not None and jnp.finfo(dtype).bits < 32 and graph.is_quantized:
            raise Error(f"is quantised: to compute in {jnp.dtype(dtype)}, use net.dequantized()")
        needed = cut(graph, outputs)
        self._graph, self._batched, self._dtype, self._outputs = graph, batched, dtype, outputs
        # A copy, since a training step may donate the net's own buffers.
        own = {node.name: weights[node.name] for node in needed.nodes if node.name in weights}
        self._weights = jax.tree.map(
            lambda w: w.astype(dtype or w.dtype), jax.device_put(own, may_alias=False)
        )
        self._prepare = Preparer(needed, self._weights)
        self._programs: dict[Hashable, Callable[[Feeds], list[Array]]] = {}

    def __call__(self, *inputs: Any) -> Any:
        with located(self._graph.source):
            feeds = calling.bind(self._graph, inputs)
        arrays, structure = jax.tree.flatten(feeds)
        traced = any(isinstance(x, jax.core.Tracer) for x in arrays)
        key = structure, traced, *((x.shape, x.dtype) for x in arrays)
        if key not in self._programs:
            self._programs[key] = self._program(feeds, traced)
        return calling.results(self._outputs, self._programs[key](feeds), inputs)

    def _program(self, feeds: Feeds, traced: bool) -> Callable[[Feeds], list[Array]]:
        shapes = {x.shape[:1] for x in jax.tree.leaves(feeds)}
        if self._batched and len(shapes) != 1:
            raise Error(f"{self._graph.source}: needs inputs with one batch size, not {shapes}")
        sample = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[self._batched :], x.dtype), feeds
        )
        with calling.explained(self._graph, sample, self._outputs):
            blobs = infer_shapes(self._graph, sample, self._outputs)
        # Winograd's transforms lose too much in half precision.
        exact = self._dtype is None or jnp.finfo(self._dtype).bits >= 32
        with jax.ensure_compile_time_eval():
            weights = self._prepare(blobs) if exact else self._weights
        run = partial(_in_chunks, self._run) if self._batched else self._run
        if traced:  # Devices and compiler options are for the outermost jit to choose.
            return partial(jax.jit(run), weights)
        if self._batched and len(devices := jax.local_devices()) > 1:
            mesh = Mesh(devices, "batch")
            weights = jax.device_put(weights, NamedSharding(mesh, PartitionSpec()))
            spread = jax.jit(partial(_spread, run, mesh), compiler_options=cpu.compiler_options())
            return lambda feeds: spread(weights, jax.device_get(feeds))
        abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), feeds)
        return partial(
            jax.jit(run).lower(weights, abstract).compile(cpu.compiler_options()), weights
        )

    def _run(self, weights: NetWeights, feeds: Feeds) -> list[Array]:
        outputs = execute(self._graph, weights, feeds, self._outputs, self._dtype)
        if self._dtype is None:
            return outputs
        return [y.astype(jnp.float32) if y.dtype == self._dtype else y for y in outputs]


Run = Callable[[NetWeights, Feeds], list[Array]]


def _in_chunks(run: Run, weights: NetWeights, feeds: Feeds) -> list[Array]:
    arrays = jax.tree.leaves(feeds)
    count, cells = len(arrays[0]), sum(math.prod(x.shape[1:]) for x in arrays)
    most = max(_CHUNK_CELLS // cells, 1) if cpu.in_use() else count
    if most >= count:
        return jax.vmap(partial(run, weights))(feeds)
    # Equal chunks, since a remainder would be compiled again.
    size = max(n for n in range(1, most + 1) if count % n == 0)
    return lax.map(partial(run, weights), feeds, batch_size=size if size > 1 else None)


def _spread(run: Run, mesh: Mesh, weights: NetWeights, feeds: Feeds) -> list[Array]:
    """Gives each device an equal share of the batch, filled up with its last sample."""
    count = len(jax.tree.leaves(feeds)[0])
    filler = [(0, -count % mesh.size)]
    feeds = jax.tree.map(lambda x: jnp.pad(x, filler + [(0, 0)] * (x.ndim - 1), "edge"), feeds)
    whole, split = PartitionSpec(), PartitionSpec(*mesh.axis_names)
    shared = jax.shard_map(
        run, mesh=mesh, in_specs=(whole, split), out_specs=split, check_vma=False
    )
    return [y[:count] for y in shared(weights, feeds)]
