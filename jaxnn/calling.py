"""How arguments become feeds and blobs become results, and the hints for a wrong input."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.errors import Error, located, quoted
from jaxnn.execute import Feeds, LayerError, infer_shapes
from jaxnn.graph import Graph
from jaxnn.op import Batch, Shape


def names_of(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def bind(graph: Graph, arguments: Sequence[Any]) -> Feeds:
    """The feeds for a call with an array for each input, or with one dict of them."""
    if _by_name(arguments):
        if unknown := [name for name in arguments[0] if name not in graph.inputs]:
            raise Error(
                f"has no input {quoted(unknown)}, only {quoted(graph.inputs)}; "
                "net.extract feeds any blob"
            )
        return as_feeds(graph, arguments[0])
    required = [name for name in graph.inputs if name not in graph.caches]
    for names in (graph.inputs, required):
        if len(names) == len(arguments):
            return as_feeds(graph, dict(zip(names, arguments)))
    count = f"{len(required)} input{'s' * (len(required) != 1)}"
    raise Error(f"takes {count} ({quoted(required)}), but got {len(arguments)}")


def each(graph: Graph, samples: Iterable[Any]) -> Iterator[Feeds]:
    """The feeds for each sample: an array, or a tuple or a dict of several. There must be one."""
    if not isinstance(samples, Iterable) or isinstance(samples, str | Mapping):
        raise Error(f"needs an iterable of samples, such as a list, not {type(samples).__name__}")
    count = 0
    for count, sample in enumerate(samples, 1):
        with located(f"sample {count - 1}"):
            feeds = bind(graph, sample if isinstance(sample, tuple) else [sample])
        yield feeds
    if not count:
        raise Error("needs at least one sample")


def results(names: Sequence[str], arrays: Sequence[Array], arguments: Sequence[Any]) -> Any:
    """A dict for a dict; otherwise an array, or a tuple of several."""
    if _by_name(arguments):
        return dict(zip(names, arrays))
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def _by_name(arguments: Sequence[Any]) -> bool:
    return len(arguments) == 1 and isinstance(arguments[0], Mapping)


def as_feeds(graph: Graph, values: Mapping[str, Any]) -> Feeds:
    if not isinstance(values, Mapping):
        raise Error(f"needs a dict of blobs by name, not {type(values).__name__}")
    graph.check_blobs(values)
    feeds: dict[str, Array | Batch] = {}
    for name, value in values.items():
        batched = isinstance(value, Batch)
        x = _as_array(name, value.data if batched else value)
        if batched and graph.tensors:
            raise Error("only ncnn has a batch axis of its own: pass the array itself")
        if (x.ndim == batched and not graph.tensors) or (x.size == 0 and name not in graph.caches):
            raise Error(f"input {name!r} needs an axis and some cells, but has shape {x.shape}")
        feeds[name] = Batch(x) if batched else x
    return feeds


def _as_array(name: str, value: Any) -> Any:
    try:
        x = value if isinstance(value, Array) else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise Error(f"input {name!r} is not an array: {error}") from None
    if not any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool)):
        what = x.dtype if x.ndim else type(value).__name__
        raise Error(f"input {name!r} must hold real numbers, not {what}")
    if isinstance(x, Array):
        return x
    # JAX knows neither long double nor another byte order, and `compile` would not notice.
    dtype = np.float64 if x.dtype.itemsize > 8 else x.dtype.newbyteorder("=")
    return x.astype(jax.dtypes.canonicalize_dtype(dtype), copy=False)


@contextmanager
def explained(graph: Graph, feeds: Feeds, names: Sequence[str]) -> Iterator[None]:
    """Adds to an error about a wrong shape a change to the inputs that would do."""
    try:
        yield
    except LayerError as error:
        raise Error(f"{error}{_hint(graph, feeds, names)}") from error.__cause__


def _channels_first(shape: Shape) -> Shape:
    return (shape[-1], *shape[:-1])


_TRANSPOSE = "looks channels-last, where ncnn has the channels first: use np.moveaxis(x, -1, 0)"
_VMAP = "looks batched: use jax.vmap(net) or net.compile(batched=True)"
_REPAIRS = {
    _TRANSPOSE: _channels_first,
    _VMAP: lambda shape: shape[1:],
    f"{_VMAP}; each sample also {_TRANSPOSE}": lambda shape: _channels_first(shape[1:]),
}


def _hint(graph: Graph, feeds: Feeds, names: Sequence[str]) -> str:
    given = ", ".join(f"{name!r} {jax.tree.leaves(x)[0].shape}" for name, x in feeds.items())
    if graph.tensors:
        declared = ", ".join(
            str(graph.tensors[name].shape) for name in feeds if name in graph.tensors
        )
        return f". Given {given}, where the file declares {declared}"
    # Only blobs that a user could mistake: first all of them, and then each on its own.
    suspects = [name for name, x in feeds.items() if not isinstance(x, Batch) and x.ndim > 1]
    for chosen in dict.fromkeys([tuple(suspects), *((name,) for name in suspects[:4])]):
        for advice, repair in _REPAIRS.items() if chosen else ():
            shapes = {name: repair(np.shape(feeds[name])) for name in chosen}  # type: ignore[arg-type]
            tried = {name: jax.ShapeDtypeStruct(s, jnp.float32) for name, s in shapes.items()}
            with suppress(Error):
                infer_shapes(graph, {**feeds, **tried}, names)
                return f". Given {given}, input {quoted(chosen)} {advice}"
    return f". Given {given}" if feeds else ""
