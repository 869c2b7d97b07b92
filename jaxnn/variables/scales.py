"""Training the scales of blobs in a format whose graph holds them, as TFLite's does.

Its integer kernels are exact only for scales that are known when they are compiled. So a net has no
variable for them until `fit` is asked to train them. While JAX traces that variable, the layers
compute in floats and round. Once it has a value, that goes into the graph, and they are exact.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn.core import BLOB_SCALE, Graph
from jaxnn.errors import require
from jaxnn.variables.kinds import ActivationScale, Variables

_LEAST_GAIN = 2**-8


def learnable(
    graph: Graph, old: ActivationScale | None, selects: Callable[[str], bool]
) -> ActivationScale | None:
    """A gain for the result of each selected layer, by which its range shrinks.

    `bases` has each layer with its scale in the graph, and `free` says which now train.
    """
    scales = graph.dialect.quantizer.blob_scales(graph)
    if not (free := [layer for layer in scales if selects(layer)]):
        return None
    gains = dict(zip(old.bases, np.asarray(old[...]))) if old is not None else {}
    gains = {(layer, scales[layer]): 1.0 for layer in free} | gains
    are_free = tuple(layer in free for layer, _ in gains)
    return ActivationScale(
        jnp.array([*gains.values()], jnp.float32), bases=tuple(gains), free=are_free
    )


def is_traced(gains: ActivationScale | None) -> bool:
    return gains is not None and isinstance(gains.get_value(), jax.core.Tracer)


def with_traced(variables: Variables, gains: ActivationScale) -> dict[str, Any]:
    """The layers' variables, and the scales as further weights."""
    values = jnp.where(np.array(gains.free), gains[...], jax.lax.stop_gradient(gains[...]))
    pairs = zip(gains.bases, jnp.unstack(jnp.maximum(values, _LEAST_GAIN)))
    return variables | {
        layer: {**variables.get(layer, {}), BLOB_SCALE: base / gain}
        for (layer, base), gain in pairs
    }


def settled(graph: Graph, gains: ActivationScale | None) -> Graph:
    """The graph with what has been learnt, where it still has the scales that that started from."""
    if gains is None:
        return graph
    require(not is_traced(gains), "has scales that JAX is tracing: pass net.merged() instead")
    values = np.nan_to_num(np.asarray(gains.get_value()), nan=1).clip(_LEAST_GAIN, 1 / _LEAST_GAIN)
    return _settled(graph, gains.bases, tuple(values.tolist()))


@lru_cache(4)
def _settled(graph: Graph, bases: tuple[tuple[str, float], ...], gains: tuple[float, ...]) -> Graph:
    changes = {layer: (base, base / gain) for (layer, base), gain in zip(bases, gains)}
    return graph.dialect.quantizer.with_blob_scales(graph, changes)
