"""One step of training, and one of validation."""

from collections.abc import Callable, Mapping
from threading import Thread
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
from jaxnn.training.optimizer import root_mean_squares

Metrics = dict[str, Array]
Loss = Callable[[Any, Any], Array | tuple[Array, Mapping[str, Array]]]

_WEIGHTS_FOR_EACH_SAMPLE = 2_500_000
"""Each chunk reads all weights and adds to all gradients, so a large net needs a larger one."""


class State(NamedTuple):
    trained: nnx.State
    rest: nnx.State
    optimizer: optax.OptState


class Steps:
    """A step is two programs, so that the new weights can overwrite the gradients."""

    def __init__(
        self,
        structure: nnx.GraphDef,
        loss: Loss,
        optimizer: optax.GradientTransformation,
        chunked: bool,
    ) -> None:
        self.structure, self.loss, self.optimizer = structure, loss, optimizer
        self.chunked, options = chunked, cpu.training_options()
        self.evaluate = devices.jit(self._evaluate, options)
        self._differentiate = devices.jit(self._of_batch, options)
        self._update = devices.jit(self._updated, options, donate_argnums=(0, 1))
        self._compiling: Thread | None = None

    def start(self, trained: nnx.State, rest: nnx.State) -> State:
        trained, rest = devices.replicated((trained, rest))
        once = cpu.xla.quick_options() if cpu.in_use() else {}
        return State(trained, rest, devices.jit(self.optimizer.init, once)(trained))

    def train(self, state: State, batch: Any) -> tuple[State, Metrics, Array]:
        """The next state, the metrics before the step, and whether its gradient is finite."""
        trained, rest, optimizer_state = state
        if not self._compiling:  # Tracing the gradient leaves the other cores idle.
            lowered = self._update.lower(optimizer_state, trained, trained)
            self._compiling = Thread(target=lowered.compile)
            self._compiling.start()
        changed, (gradients, metrics) = self._differentiate(trained, rest, batch)
        self._compiling.join()
        optimizer_state, trained, is_finite = self._update(optimizer_state, gradients, trained)
        rest = jax.tree.map(lambda old, new: old if new is None else new, rest, changed)
        return State(trained, rest, optimizer_state), metrics, is_finite

    def _of_batch(self, trained: nnx.State, rest: nnx.State, batch: Any) -> tuple[nnx.State, Any]:
        """What has not changed is None: a program would copy it."""
        compute = (
            devices.on_each_part(self._accumulated, batch) if self.chunked else self._gradients
        )
        following, results = compute(trained, rest, batch)
        return jax.tree.map(lambda old, new: None if new is old else new, rest, following), results

    def _updated(
        self, state: optax.OptState, gradients: nnx.State, trained: nnx.State
    ) -> tuple[optax.OptState, Any, Array]:
        updates, state = self.optimizer.update(gradients, state, trained)
        is_finite = jnp.isfinite(root_mean_squares(gradients)).all()
        return state, optax.apply_updates(trained, updates), is_finite

    def _evaluate(self, trained: nnx.State, rest: nnx.State, batch: Any) -> Metrics:
        model = nnx.merge(self.structure, trained, rest, copy=True)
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
