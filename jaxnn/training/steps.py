"""One step of training, and one of validation."""

import ctypes
import platform
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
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
from jaxnn.training.optimizer import rms

Metrics = dict[str, Array]
Loss = Callable[[Any, Any], Array | tuple[Array, Mapping[str, Array]]]

_WEIGHTS_FOR_EACH_SAMPLE = 2_500_000
"""Each chunk reads all weights and adds to all gradients, so a large net needs a larger one."""
_SAMPLES_FOR_WIDE_KERNELS = 4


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
        self._is_compiled = False

    def start(self, trained: nnx.State, rest: nnx.State) -> State:
        trained, rest = devices.replicated((trained, rest))
        once = cpu.xla.quick_options() if cpu.in_use() else {}
        return State(trained, rest, devices.jit(self.optimizer.init, once)(trained))

    def train(self, state: State, batch: Any) -> tuple[State, Metrics, Array]:
        """The next state, the metrics before the step, and whether its gradient is finite."""
        trained, rest, optimizer_state = state
        with nullcontext() if self._is_compiled else self._compiling(state):
            changed, (gradients, metrics) = self._differentiate(trained, rest, batch)
        optimizer_state, trained, is_finite = self._update(optimizer_state, gradients, trained)
        rest = jax.tree.map(lambda old, new: old if new is None else new, rest, changed)
        return State(trained, rest, optimizer_state), metrics, is_finite

    @contextmanager
    def _compiling(self, state: State) -> Iterator[None]:
        """Compiles the update meanwhile, since tracing the gradient leaves the other cores idle."""
        with ThreadPoolExecutor(1) as pool:
            pool.submit(self._update.lower(state.optimizer, state.trained, state.trained).compile)
            yield
        self._is_compiled = True
        if platform.libc_ver()[0] == "glibc":  # It holds on to all that the compiler has freed.
            ctypes.CDLL(None).malloc_trim(0)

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
        is_finite = jnp.isfinite(jnp.stack([rms(x) for x in jax.tree.leaves(gradients)])).all()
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
        size = chunk_size(count, _samples_at_once(trained, batch))
        if size == count:
            return self._gradients(trained, rest, batch)

        def add(carry: Any, chunk: Any) -> tuple[Any, Metrics]:
            rest, (gradients, metrics) = self._gradients(trained, carry[0], chunk)
            return (rest, optax.tree.add_scale(carry[1], size / count, gradients)), metrics

        chunks = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), batch)
        (rest, gradients), metrics = lax.scan(add, (rest, optax.tree.zeros_like(trained)), chunks)
        return rest, (gradients, jax.tree.map(jnp.mean, metrics))


def _samples_at_once(trained: nnx.State, batch: Any) -> int:
    arrays = jax.tree.leaves(trained)
    # Winograd's form transforms these for each chunk, which pays only for enough pixels.
    wide = sum(x.size for x in arrays if x.shape[:2] == (3, 3))
    elements = sum(x.size // len(x) for x in jax.tree.leaves(batch))
    return max(
        cpu.samples_at_once(batch),
        sum(x.size for x in arrays) // _WEIGHTS_FOR_EACH_SAMPLE,
        min(wide // (2 * elements), _SAMPLES_FOR_WIDE_KERNELS),
    )
