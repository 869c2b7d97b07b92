"""While a function is exported, a net of the same format is one primitive, and keeps its layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching

from jaxnn.core.execution import execute
from jaxnn.core.graph import Graph
from jaxnn.core.op import Batch, Feeds
from jaxnn.core.weights import NetWeights
from jaxnn.errors import Error

target = jax.make_user_context(None)
"""The dialect that is being exported to. It is part of `jit`'s cache key."""
PRIMITIVE = Primitive("net")
PRIMITIVE.multiple_results = True


@dataclass(frozen=True)
class Call:
    """The operands are the inputs, in the file's own shapes, and then the leaves of the weights."""

    graph: Graph
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    weights: Any
    results: tuple[jax.ShapeDtypeStruct, ...]


def embed(graph: Graph, weights: NetWeights, feeds: Feeds, names: tuple[str, ...]) -> list[Array]:
    def results(feeds: Feeds) -> list[jax.ShapeDtypeStruct]:
        return jax.eval_shape(partial(execute, graph, names=names), weights, feeds)

    if graph.state:
        raise Error("has variables, which an exported function cannot keep between calls")
    expected, arrays = results(feeds), dict[str, Any](feeds)
    if graph.between(feeds, names)[1] or any(isinstance(x, Batch) for x in feeds.values()):
        raise Error("can only be exported with an array for each of its inputs")
    if any(graph.tensor(name).quantized and x.dtype.kind != "f" for name, x in arrays.items()):
        raise Error("is exported with real values for its inputs, not with their integers")
    try:
        whole = {
            n: x.reshape(graph.dialect.whole_shape(graph, n, x.shape)) for n, x in arrays.items()
        }
    except Error:  # There is a batch in the place of a leading 1.
        ys = jax.vmap(lambda sample: embed(graph, weights, sample, names))(feeds)
    else:
        leaves, structure = jax.tree.flatten(weights)
        call = Call(graph, tuple(whole), names, structure, tuple(results(whole)))
        ys = PRIMITIVE.bind(*whole.values(), *leaves, call=call)
    return [y.reshape(like.shape) for y, like in zip(ys, expected)]


def _for_each_sample(arrays: Sequence[Array], axes: Sequence[Any], *, call: Call) -> Any:
    """A file's layers take one sample, so each of a batch gets a copy of them."""
    count = next(x.shape[axis] for x, axis in zip(arrays, axes) if axis is not None)
    rows = (
        [x] * count if axis is None else jnp.unstack(x, axis=axis) for x, axis in zip(arrays, axes)
    )
    results = [PRIMITIVE.bind(*sample, call=call) for sample in zip(*rows)]
    return [jnp.stack(ys) for ys in zip(*results)], [0] * len(call.results)


PRIMITIVE.def_abstract_eval(
    lambda *_, call: [jax.core.ShapedArray(y.shape, y.dtype) for y in call.results]
)
batching.primitive_batchers[PRIMITIVE] = _for_each_sample
