"""The fastest way to run fixed weights."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax._src.config import embedded_constants_max_bytes
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxnn.core import calling, disk_cache, staging
from jaxnn.core.execution import execute, in_float32, infer_shapes
from jaxnn.core.graph import Graph
from jaxnn.core.op import Batch, Feeds
from jaxnn.core.programs import Recent
from jaxnn.core.weights import NetWeights
from jaxnn.errors import Error, located
from jaxnn.layers import cpu
from jaxnn.layers.cpu.xla import in_chunks
from jaxnn.layers.shapes import Shape

Prepare = Callable[[Mapping[str, Shape] | None], NetWeights]
"""Gives the weights for the shapes of the blobs or, for None, as they are."""


class Compiled:
    """A function of a net's inputs. It compiles once for each set of input shapes."""

    most_constant = 2**16
    """Smaller weights are constants, which a call need not pass and XLA rearranges only once.

    With 0, a call takes a few percent longer, but other weights get the same program.
    """

    def __init__(
        self,
        graph: Graph,
        preparer: Callable[[DTypeLike | None], Prepare],
        *,
        batched: bool,
        dtype: DTypeLike | None,
        outputs: Sequence[str],
    ) -> None:
        self._bfloat16 = cpu.in_use() and dtype is not None and jnp.dtype(dtype) == jnp.bfloat16
        dtype = jnp.float32 if self._bfloat16 else dtype
        self._half = dtype is not None and jnp.finfo(dtype).bits < 32
        self._graph, self._batched, self._dtype, self._outputs = graph, batched, dtype, outputs
        self._prepare, self._blobs = preparer(dtype), graph.wanted(outputs)
        self._programs = Recent()
        self._last: tuple[Any, Any] = None, None
        deciding = (n for n, name in enumerate(graph.inputs) if name in graph.deciding)
        self._deciding = [] if batched else list(deciding)

    def __call__(self, *inputs: Any) -> Any:
        if self._deciding and not (
            len(inputs) == len(self._graph.inputs)
            and all(map(_is_native, inputs))
            and all(staging.is_few(inputs[n]) for n in self._deciding)
        ):
            return self._in_stages(inputs)
        # Checking the arguments takes longer than a small net runs, so each kind is checked once.
        if all(map(_is_native, inputs)):
            key: Any = tuple([(type(x), x.shape, x.dtype) for x in inputs])
            for n in self._deciding:
                key += (inputs[n].tobytes(),)
            last = self._last
            if key != last[0]:  # A loop repeats one kind, and need not wait for the lock.
                last = self._last = key, self._programs.get(key, lambda: self._for_arrays(inputs))
            ys = last[1](list(inputs))
            return ys[0] if len(ys) == 1 else tuple(ys)
        arrays, structure = jax.tree.flatten(inputs, lambda x: x is not inputs and _is_value(x))
        if not all(map(_is_native, arrays)):
            with located(self._graph.source):
                feeds = calling.bind(self._graph, inputs)
            return calling.results(self._outputs, list(self(feeds).values()), inputs)
        key = structure, *((type(x), x.shape, x.dtype) for x in arrays)
        program = self._programs.get(key, lambda: self._for_arrays(inputs))
        return calling.results(self._outputs, program(arrays), inputs)

    def _in_stages(self, inputs: Sequence[Any]) -> Any:
        """For a graph whose shapes follow from the values of its inputs."""
        graph = self._graph
        program = self._programs.get(
            None, lambda: partial(staging.jit(graph, self._run), self._prepare(None))
        )
        with located(graph.source):
            return calling.results(self._outputs, program(calling.bind(graph, inputs)), inputs)

    def _for_arrays(self, inputs: Sequence[Any]) -> Callable[[list[Array]], list[Array]]:
        arrays, structure = jax.tree.flatten(inputs)
        with located((graph := self._graph).source):
            feeds = calling.bind(graph, inputs)
            known = staging.constants(graph, feeds) if self._deciding else {}
            weights, layout = jax.tree.flatten(self._weights_for({**feeds, **known}))
        most = self.most_constant
        leaves = [_as_matrix(w) for w in weights if w.size > most]
        compute = partial(_in_chunks, self._run) if self._batched else self._run

        def run(leaves: list[Array], arrays: list[Array]) -> list[Array]:
            given = iter(leaves)
            own = [next(given).reshape(w.shape) if w.size > most else w for w in weights]
            if graph.is_quantized:  # XLA would merge constant scales, and so move ties.
                own = jax.lax.optimization_barrier(own)
            feeds = calling.bind(graph, jax.tree.unflatten(structure, arrays))
            return compute(jax.tree.unflatten(layout, own), {**feeds, **known})

        if any(isinstance(x, jax.core.Tracer) for x in (*arrays, *weights)):
            return partial(jax.jit(run), leaves)  # Devices and options are the outermost jit's.
        options = partial(cpu.compiler_options, narrow=any(w.dtype.itemsize < 4 for w in weights))
        if self._batched and len(devices := jax.local_devices()) > 1:
            mesh = Mesh(devices, "batch")
            leaves = jax.device_put(leaves, NamedSharding(mesh, PartitionSpec()))
            whole, split = PartitionSpec(), PartitionSpec("batch")
            shared = jax.shard_map(
                run, mesh=mesh, in_specs=(whole, split), out_specs=split, check_vma=False
            )
            program = partial(jax.jit(shared, compiler_options=options(busy=True)), leaves)
            return partial(_spread, program, NamedSharding(mesh, split))
        abstract = [
            jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in arrays
        ]
        settings = self._blobs, self._batched, self._dtype, self._bfloat16
        baked = [w.shape if w.size > most else w for w in weights]
        closure = graph, settings, known, str(structure), str(layout), baked
        # Else jax 0.12 passes them anyway.
        with embedded_constants_max_bytes(8 * Compiled.most_constant):
            return partial(disk_cache.compiled(run, (leaves, abstract), options(), closure), leaves)

    def _weights_for(self, feeds: Feeds) -> NetWeights:
        """Checks the input shapes, and prepares the weights for them."""
        sizes = {x.shape[:1] for x in jax.tree.leaves(feeds)}
        if self._batched and len(sizes) != 1:
            raise Error(f"needs inputs with one batch size, not {sizes}")
        sample = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[1:] if self._batched else x.shape, x.dtype),
            feeds,
        )
        with calling.explained(self._graph, staging.unmarked(sample), self._blobs):
            key = self._graph, repr(sample), self._blobs
            shapes = disk_cache.cached(lambda: infer_shapes(self._graph, sample, self._blobs), key)
        with jax.ensure_compile_time_eval(), cpu.bfloat16_products(enabled=self._bfloat16):
            # Winograd's transforms lose too much in half precision.
            return self._prepare(None if self._half else shapes)

    def _run(self, weights: NetWeights, feeds: Feeds) -> list[Array]:
        with cpu.bfloat16_products(enabled=self._bfloat16):
            outputs = execute(self._graph, weights, feeds, self._blobs, self._dtype)
        return in_float32(outputs, self._dtype)


def _as_matrix(w: Any) -> Any:
    """XLA would reshape a kernel of half floats on each call, by way of float32."""
    with jax.ensure_compile_time_eval():
        return w.reshape(-1, w.shape[-1]) if w.ndim > 2 and w.dtype.itemsize == 2 else w


def _is_native(x: Any) -> bool:
    """Whether XLA can read it as it is."""
    if isinstance(x, np.ndarray):
        return x.dtype.isnative and x.dtype.itemsize <= 8
    return isinstance(x, Array)


def _is_value(x: Any) -> bool:
    return not isinstance(x, dict | Batch)


Run = Callable[[Any, Any], list[Array]]


def _in_chunks(run: Run, weights: NetWeights, feeds: Feeds) -> list[Array]:
    return in_chunks(jax.vmap(partial(run, weights)), feeds, cpu.samples_at_once(feeds))


def _spread(
    program: Callable[[list[Array]], list[Array]], split: NamedSharding, feeds: list[Array]
) -> list[Array]:
    """Gives each device an equal share of the batch, filled up with its last sample."""
    count = len(feeds[0])
    if not (missing := -count % split.num_devices):
        return program(jax.device_put(feeds, split))
    rows = np.arange(count + missing).clip(max=count - 1)
    return [y[:count] for y in _spread(program, split, [np.asarray(x)[rows] for x in feeds])]
