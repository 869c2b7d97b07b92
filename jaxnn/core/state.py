"""Running a graph that keeps state between calls. The state is a dict of arrays by name."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxnn.core.execution import execute
from jaxnn.core.graph import Graph
from jaxnn.core.op import Feeds
from jaxnn.core.tensor import Tensor
from jaxnn.core.weights import NetWeights
from jaxnn.errors import Error, quoted

State = dict[str, Array]


def _entries(graph: Graph) -> list[Graph]:
    if graph.caches:
        raise Error(
            f"has the attention caches {quoted(graph.caches)}: run it from Python, with net.step"
        )
    return [graph.dialect.with_state(entry) for entry in (graph, *graph.siblings)]


def types(graph: Graph) -> dict[str, Tensor]:
    """A file's entry points share their variables, so these are all of them."""
    return {v.name: entry.tensor(v.first) for entry in _entries(graph) for v in entry.state}


def initial(graph: Graph, weights: NetWeights) -> State:
    found: State = {}
    # An entry point that sets no initial value leaves that to another.
    for entry in sorted(_entries(graph), key=_stored_beforehand):
        if entry.state:
            values = execute(entry, weights, {}, [v.first for v in entry.state])
            found |= {v.name: x for v, x in zip(entry.state, values)}
    return {name: found[name].astype(tensor.held_as) for name, tensor in types(graph).items()}


def _stored_beforehand(graph: Graph) -> int:
    return len(graph.between((), [v.first for v in graph.state])[0])


def checked(graph: Graph, state: Any) -> State:
    wanted = types(graph)
    if not isinstance(state, Mapping):
        raise Error(f"the state must be a dict as from initial_state(), not {type(state).__name__}")
    if missing := [name for name in wanted if name not in state]:
        raise Error(f"the state lacks the variable {quoted(missing)}")
    if unknown := [name for name in state if name not in wanted]:
        raise Error(f"has no variable {quoted(unknown)}, only {quoted(wanted) or 'none'}")
    for name, tensor in wanted.items():
        x, dtype = state[name], jnp.dtype(tensor.held_as)
        is_array = hasattr(x, "dtype") and hasattr(x, "shape")
        if not is_array or (x.shape, x.dtype.kind) != (tensor.shape, dtype.kind):
            got = f"{x.dtype} {x.shape}" if is_array else type(x).__name__
            raise Error(f"the variable {name!r} must be {dtype} {tensor.shape}, not {got}")
    return dict(state)


def step(
    graph: Graph, weights: NetWeights, state: State, feeds: Feeds, dtype: Any = None
) -> tuple[State, list[Array]]:
    """The next state, and the outputs."""
    graph, count = graph.dialect.with_state(graph), len(graph.outputs)
    before = {v.first: state[v.name] for v in graph.state}
    names = [*graph.outputs, *(v.last for v in graph.state)]
    blobs, after = execute(graph, weights, {**feeds, **before}, names, dtype), dict(state)
    for (name, *_), x in zip(graph.state, blobs[count:]):
        if x.size != state[name].size:
            raise Error(
                f"a step would change the variable {name!r} from {state[name].shape} to {x.shape}. "
                "It takes one frame: lax.scan runs a sequence, and jax.vmap several streams"
            )
        after[name] = x.reshape(state[name].shape).astype(state[name].dtype)
    return after, blobs[:count]


def as_frames(graph: Graph, feeds: Feeds) -> Feeds | None:
    """For a graph with state, feeds that have a leading axis of time. For other feeds, None.

    Where a graph has resource variables, that axis may also take the place of a leading 1.
    """
    if graph.caches or not graph.dialect.with_state(graph).state:
        return None
    shapes, frames = dict[str, Any](zip(graph.inputs, graph.input_shapes)), dict[str, Any]()
    for name, x in dict[str, Any](feeds).items():
        is_fixed = graph.state and shapes[name][:1] == (1,)
        frames[name] = x[:, None] if is_fixed and x.ndim == len(shapes[name]) and len(x) > 1 else x
        if frames[name].ndim != len(shapes[name]) + 1:
            return None
    if len(counts := {len(x) for x in frames.values()}) > 1:
        raise Error(f"needs as many frames of each input, not {quoted(sorted(counts))}")
    return frames or None
