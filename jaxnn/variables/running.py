"""From a graph and its variables to weights, and to results."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxnn.core import BLOB_SCALE, Feeds, Graph, Model, NetWeights, ties
from jaxnn.core import state as stateful
from jaxnn.core.execution import execute, in_float32
from jaxnn.core.modes import with_automatic_sharding
from jaxnn.errors import Error
from jaxnn.layers.promotion import standard_promotion
from jaxnn.variables import batch_norm, lora, low_rank
from jaxnn.variables.kinds import value_of

Held = Mapping[str, Mapping[str, Any]]


@standard_promotion()
def weights_of(
    graph: Graph, variables: Held, *, folded: bool = True, apart: Container[str] = ()
) -> NetWeights:
    """The arrays of the file's own layers, which must still have the shapes that those need.

    Adapters are merged into them, bar those of the layers that are `apart`.
    """
    weights: dict[str, Any] = {}
    owners = ties.owners(graph)
    for node in graph.every_node:
        for spec in node.op.weights():
            tie = owners.get((node.name, spec.name))
            layer, held = (tie.owner[0], tie.spec) if tie else (node.name, spec)
            array = value_of(variables[layer][held.name])
            if jnp.shape(array) != held.shape:
                raise Error(
                    f"the {spec.name} of {node} must have shape {held.shape}, "
                    f"but has been set to {jnp.shape(array)}"
                )
            if layer not in apart:
                array = lora.adapted(array, held.name, variables[layer])
            array = ties.rearranged(array, held, spec) if tie else array
            weights.setdefault(node.name, {})[spec.name] = array
        if BLOB_SCALE in variables.get(node.name, {}):
            weights.setdefault(node.name, {})[BLOB_SCALE] = variables[node.name][BLOB_SCALE]
        if folded and batch_norm.is_put_back(own := variables.get(node.name, {})):
            weights[node.name] = batch_norm.folded(weights[node.name], own)
    return weights


@dataclass(frozen=True)
class Run:
    """What a net's programs are traced from. It holds no net, so that JAX's caches hold none."""

    graph: Graph
    dtype: Any = None
    training: bool = False

    def _model(self, variables: Held) -> Model:
        graph, apart = self.graph, low_rank.layers_of(self.graph, variables)
        weights = weights_of(graph, variables, folded=not self.training, apart=apart)
        weights = graph.dialect.quantizer.tie_scales(graph, weights)
        with standard_promotion():
            return low_rank.with_adapters(graph, weights, variables, apart)

    def forward(
        self, names: tuple[str, ...], variables: Held, feeds: Feeds
    ) -> tuple[list[Array], batch_norm.Statistics]:
        def run(variables: Held, feeds: Feeds) -> Any:
            graph, weights = self._model(variables)
            if self.training:
                return batch_norm.run(graph, weights, variables, feeds, names, self.dtype)
            return execute(graph, weights, feeds, names, self.dtype), {}

        outputs, statistics = with_automatic_sharding(run, variables, feeds)
        return in_float32(outputs, self.dtype), statistics

    def step(self, variables: Held, state: Any, feeds: Feeds) -> tuple[Any, list[Array]]:
        def run(held: Any, feeds: Feeds) -> Any:
            step = self.graph.dialect.caches.step if self.graph.caches else stateful.step
            return step(*self._model(held[0]), held[1], feeds, self.dtype)

        after, outputs = with_automatic_sharding(run, (variables, state), feeds)
        return after, in_float32(outputs, self.dtype)
