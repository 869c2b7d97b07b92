"""One step of training, and one of validation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, lax

from jaxnn.errors import Error
from jaxnn.layers import cpu
from jaxnn.layers.cpu.xla import chunk_size
from jaxnn.training import devices

Metrics = dict[str, Array]
Loss = Callable[[Any, Any], Array | tuple[Array, Mapping[str, Array]]]

_WEIGHTS_FOR_EACH_SAMPLE = 2_500_000
"""Each chunk reads all weights and adds to all gradients, so a large net needs a larger one."""


class State(NamedTuple):
    trained: nnx.State
    rest: nnx.State
    optimizer: optax.OptState


@dataclass(frozen=True, eq=False)
class Steps:
    structure: nnx.GraphDef
    loss: Loss
    optimizer: optax.GradientTransformation
    chunked: bool

    def train(
        self, trained: nnx.State, rest: nnx.State, optimizer_state: optax.OptState, batch: Any
    ) -> tuple[State, Metrics, Array]:
        """The next state, the metrics before the step, and whether the step is finite."""
        compute = (
            devices.on_each_part(self._accumulated, batch) if self.chunked else self._gradients
        )
        rest, (gradients, metrics) = compute(trained, rest, batch)
        updates, optimizer_state = self.optimizer.update(gradients, optimizer_state, trained)
        state = State(optax.apply_updates(trained, updates), rest, optimizer_state)
        return state, metrics, jnp.isfinite(optax.tree.sum(updates))

    def evaluate(self, state: State, batch: Any) -> Metrics:
        model = nnx.merge(self.structure, state.trained, state.rest, copy=True)
        model.eval()
        return self._measure(model, batch)

    def _measure(self, model: nnx.Module, batch: Any) -> Metrics:
        result = self.loss(model, batch)
        value, metrics = result if isinstance(result, tuple) else (result, {})
        if np.shape(value):
            raise Error(f"the loss must be one number, such as a mean, but has shape {value.shape}")
        return {"loss": value, **{name: metric.mean() for name, metric in metrics.items()}}

    def _gradients(self, trained: nnx.State, rest: nnx.State, batch: Any) -> tuple[nnx.State, Any]:
        """The new state of what is not trained, and the gradients with the metrics."""

        # Only what is trained is an argument, so nothing is propagated back through frozen layers.
        def objective(trained: nnx.State) -> tuple[Array, tuple[nnx.State, Metrics]]:
            model = nnx.merge(self.structure, trained, rest, copy=True)
            metrics = self._measure(model, batch)
            paths = {path for path, _ in nnx.to_flat_state(rest)}
            return metrics["loss"], (nnx.state(model, lambda path, _: path in paths), metrics)

        gradients, (following, metrics) = jax.grad(objective, has_aux=True)(trained)
        return following, (gradients, metrics)

    def _accumulated(
        self, trained: nnx.State, rest: nnx.State, batch: Any
    ) -> tuple[nnx.State, Any]:
        count = len(jax.tree.leaves(batch)[0])
        weights = sum(x.size for x in jax.tree.leaves(trained))
        size = chunk_size(
            count, max(cpu.samples_at_once(batch), weights // _WEIGHTS_FOR_EACH_SAMPLE)
        )
        if size == count:
            return self._gradients(trained, rest, batch)

        def add(carry: Any, chunk: Any) -> tuple[Any, Metrics]:
            rest, (gradients, metrics) = self._gradients(trained, carry[0], chunk)
            return (rest, optax.tree.add_scale(carry[1], size / count, gradients)), metrics

        chunks = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), batch)
        (rest, gradients), metrics = lax.scan(add, (rest, optax.tree.zeros_like(trained)), chunks)
        return rest, (gradients, jax.tree.map(jnp.mean, metrics))
