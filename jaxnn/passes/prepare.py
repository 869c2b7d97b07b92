"""Work on fixed weights that need not be repeated for each input."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxnn.core import Graph, NetWeights, Shape, Weights
from jaxnn.layers import cpu
from jaxnn.layers.cpu import winograd
from jaxnn.layers.definitions import Geometry


@dataclass(frozen=True)
class _Winograd:
    """Replaces the kernel with its transform, which has an axis fewer."""

    tile: int

    def __call__(self, weights: Weights) -> Weights:
        return {**weights, "weight": winograd.transform_kernel(weights["weight"], self.tile)}


def _halved(weights: Weights) -> Weights:
    return {**weights, "weight": weights["weight"].astype(jnp.bfloat16)}


def of_floats(geometry: Geometry) -> Callable[[Weights], Weights] | None:
    if cpu.suits_halves(geometry):
        return _halved
    tile = cpu.winograd_tile(geometry)
    return _Winograd(tile) if tile else None


class Preparer:
    """Prepares a snapshot of weights for the shapes of a run. Other runs share what they can."""

    def __init__(self, graph: Graph, weights: NetWeights, dtype: DTypeLike | None) -> None:
        def copy(array: Array) -> Any:  # A training step may donate the net's own buffers.
            xp: Any = jnp if isinstance(array, jax.core.Tracer) else np
            return xp.array(array, dtype or array.dtype)

        self._work = graph.dialect.preparation
        self._nodes = [node for node in graph.nodes if node.name in weights]
        with jax.ensure_compile_time_eval():
            copies = {n.name: jax.tree.map(copy, weights[n.name]) for n in self._nodes}
            self._weights = jax.device_put(copies)
        self._done: dict[tuple[str, Hashable], Weights] = {}

    def __call__(self, shapes: Mapping[str, Shape] | None) -> NetWeights:
        prepared = dict(self._weights)
        if not shapes or any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(prepared)):
            return prepared
        for node in self._nodes:
            if work := self._work(node.op, *(shapes[name] for name in node.inputs)):
                if (node.name, work) not in self._done:
                    # On the host, where nothing has to be compiled for it.
                    on_host = jax.tree.map(np.asarray, prepared[node.name])
                    self._done[node.name, work] = jax.device_put(work(on_host))
                prepared[node.name] = self._done[node.name, work]
        return prepared
