"""Work on fixed weights that need not be repeated for each input."""

from collections.abc import Callable, Mapping

import jax
import numpy as np

from jaxnn.graph import Graph
from jaxnn.op import NetWeights, Shape, Weights


class Preparer:
    """Prepares weights for the shapes of a run. Runs at other shapes share what they can."""

    def __init__(self, graph: Graph, weights: NetWeights) -> None:
        self._graph, self._weights = graph, weights
        self._done: dict[tuple[str, Callable[[Weights], Weights]], Weights] = {}

    def __call__(self, shapes: Mapping[str, Shape]) -> NetWeights:
        prepared = dict(self._weights)
        for node in self._graph.nodes:
            if node.name in prepared and (
                step := node.op.preparation(*(shapes[name] for name in node.inputs))
            ):
                if (node.name, step) not in self._done:
                    # On the host, where nothing has to be compiled for it.
                    on_host = jax.tree.map(np.asarray, prepared[node.name])
                    self._done[node.name, step] = jax.device_put(step(on_host))
                prepared[node.name] = self._done[node.name, step]
        return prepared
