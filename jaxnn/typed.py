"""Calling a graph whose file declares types, and shapes with a leading 1 for the batch."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxnn.errors import Error
from jaxnn.graph import Graph
from jaxnn.tensor import Tensor


def call(
    graph: Graph,
    run: Callable[[Any], list[Array]],
    feeds: Any,
    names: Sequence[str],
    dtype: DTypeLike | None,
) -> list[Array]:
    """Runs on the declared shapes, on samples without the leading 1, or on a batch in its place."""
    tensors = {name: graph.tensors.get(name, Tensor(x.shape)) for name, x in feeds.items()}
    in_integers = any(
        not _is_float(x) and "int" in tensors[name].dtype for name, x in feeds.items()
    )

    def as_declared(feeds: Any) -> list[Array]:
        ys = run({name: decoded(name, tensors[name], x, dtype) for name, x in feeds.items()})
        results = zip(map(graph.tensors.get, names), map(jnp.asarray, ys))
        return [t.integers(y) if in_integers and t and t.quantized else y for t, y in results]

    def of_samples(samples: Any) -> list[Array]:
        ys = as_declared(feeds | {name: x[None] for name, x in samples.items()})
        return [y[0] if y.shape[:1] == (1,) else y for y in ys]

    own = {name: x for name, x in feeds.items() if tensors[name].shape[:1] == (1,)}
    missing_axes = {len(tensors[name].shape) - x.ndim for name, x in own.items()}
    if missing_axes == {1}:
        return of_samples(own)
    if missing_axes - {0}:
        expected, given = ([each[name].shape for name in own] for each in (tensors, own))
        raise Error(f"expects {expected}, or a batch in place of the 1, but got {given}")
    batch = {name: x for name, x in own.items() if len(x) > 1}
    if batch and all(tensors[name].first_axis_is_free for name in batch):
        # The graph says what a longer axis means, which may be time. Many only take 1 after all.
        with suppress(Error):
            return as_declared(feeds)
    if len({len(x) for x in batch.values()}) > 1:
        raise Error("needs inputs with one batch size")
    return jax.vmap(of_samples)(batch) if batch else as_declared(feeds)


def _is_float(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def decoded(name: str, tensor: Tensor, x: Array, dtype: DTypeLike | None = None) -> Array:
    """A feed as the layers take it: for a quantised tensor, real values on its grid."""
    if not tensor.quantized:
        real = dtype or jnp.result_type(x, jnp.float32)
        return x.astype(real if tensor.is_real else jax.dtypes.canonicalize_dtype(tensor.dtype))
    if _is_float(x):
        return tensor.snapped(x)
    if x.dtype != tensor.dtype:
        raise Error(f"input {name!r} takes {tensor.dtype} or real values, but got {x.dtype}")
    return tensor.real(x.astype(jnp.int32) - tensor.zero_point)


def declared_feeds(graph: Graph) -> dict[str, jax.ShapeDtypeStruct]:
    """Stand-ins for the inputs."""
    tensors = [graph.tensors.get(name, Tensor(())) for name in graph.inputs]
    types = ("float32" if t.is_real else jax.dtypes.canonicalize_dtype(t.dtype) for t in tensors)
    return dict(zip(graph.inputs, map(jax.ShapeDtypeStruct, graph.input_shapes, types)))
