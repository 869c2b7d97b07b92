"""The training loop."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jaxnn.errors import Error, require
from jaxnn.layers import cpu
from jaxnn.net import Net, is_measuring, set_dtype, with_scales
from jaxnn.training import deadline, devices
from jaxnn.training.checkpoints import Checkpoints
from jaxnn.training.history import History
from jaxnn.training.optimizer import relative_adam
from jaxnn.training.progress import Display
from jaxnn.training.steps import Loss, Steps


def fit(
    model: nnx.Module,
    batches: Iterable[Any] | Callable[[int], Iterable[Any]],
    loss: Loss,
    optimizer: optax.GradientTransformation | None = None,
    *,
    epochs: int = 1,
    validation: Iterable[Any] | None = None,
    maximize: str | None = None,
    frozen: nnx.filterlib.Filter = None,
    trainable: nnx.filterlib.Filter = nnx.Param,
    checkpoints: str | os.PathLike[str] | None = None,
    chunked: bool = False,
    dtype: DTypeLike | None = None,
    progress: bool = True,
) -> History:
    """Trains a net, or any Flax module, in place. Each batch is split over all devices.

    Args:
        batches: Pytrees of arrays with a leading batch axis, gone through once in each epoch; or
            a function from the epoch to those. With several hosts, each gives its own part.
        loss: From the model and a batch to the mean loss, or to that and a dict of mean metrics.
        optimizer: By default, `relative_adam()`.
        validation: Batches to evaluate after each epoch. The model ends with the best weights.
        maximize: The metric that says which are best, instead of the lowest loss.
        frozen: A Flax filter, such as `net.select(before="pool5")`, of what is not to be trained.
        trainable: A Flax filter of the variables to train.
        checkpoints: A local folder to save each epoch to, and to resume from. Whatever else it
            holds is left alone.
        chunked: On a CPU, takes a few samples of each batch at a time, which is faster and needs
            less memory. The steps are the same if the loss is a mean over independent samples.
            It is ignored where a net in training mode takes statistics of the batch.
        dtype: The type in which each `Net` of the model computes meanwhile, such as
            `jnp.bfloat16`. Variables, gradients and results stay float32.

    Raises:
        Error: The loss or its gradient is no longer finite. The model then has the last weights
            with a finite loss.

    >>> def loss(net, batch):
    ...     return -jnp.log(jax.vmap(net)(batch)[:, 3]).mean()
    >>> len(jaxnn.fit(net, [xs], loss, epochs=2, progress=False).losses)
    2
    """
    if epochs > 1 and (isinstance(batches, Iterator) or isinstance(validation, Iterator)):
        raise Error("an iterator lasts for one epoch only: pass a list, or a function of the epoch")
    optimizer = optimizer or relative_adam()
    selected = with_scales(model, nnx.All(trainable, nnx.Not(frozen)))
    clone = nnx.clone(model)
    nets = [x for _, x in nnx.iter_graph(clone) if isinstance(x, Net)]
    if dtype is not None:
        require(nets, "`dtype` is for a model with a jaxnn.Net: give other layers their own")
        for net in nets:
            set_dtype(net, dtype)
    chunked = chunked and cpu.in_use() and not any(map(is_measuring, nets))
    structure, variables = nnx.split(clone)
    trained, rest = nnx.split_state(variables, selected, ...)
    if not jax.tree.leaves(trained):
        raise Error("there is nothing to train: all of the model is frozen")
    steps = Steps(structure, loss, optimizer, chunked)
    state, history = steps.start(trained, rest), History()
    best: Any = devices.one_copy(state[:2])
    if store := checkpoints is not None and Checkpoints(checkpoints):
        store.check_room(epochs)
        if saved := store.restore((state, state[:2])):
            (state, best), history = devices.replicated(saved[0]), saved[1]
            del saved
    good = devices.one_copy(state[:2])  # The model keeps these if the run is interrupted.
    try:
        with Display(epochs, enabled=progress) as display:
            for epoch in range(len(history.epochs), epochs):
                if validation is None:
                    best = ()  # It would hold another copy of the weights.
                source = batches(epoch) if callable(batches) else batches
                display.start(epoch, len(source) if isinstance(source, Sized) else None)
                means = _Means()
                was_finite: Any = True
                for batch in source:
                    deadline.check()
                    following, metrics, is_finite = steps.train(state, devices.sharded(batch))
                    # Asked a step late, so that the devices need not wait for the next batch.
                    if not was_finite:  # An optimiser may have skipped the step.
                        _check_step(good[0], state.trained, len(history.losses))
                    history.losses.append(means.add(metrics, batch)["loss"])
                    if not math.isfinite(history.losses[-1]):
                        raise Error(
                            f"the loss is {history.losses[-1]} at step {len(history.losses)}, so "
                            "the model keeps the last weights with a finite one: lower the "
                            "learning rate, and check the batch and its preprocessing"
                        )
                    good, state, was_finite = devices.one_copy(state[:2]), following, is_finite
                    display.advance(means.result())
                report = means.result()
                _check_step(good[0], state.trained, len(history.losses))
                if validation is not None:
                    means = _Means()
                    for batch in validation:
                        means.add(steps.evaluate(*state[:2], devices.sharded(batch)), batch)
                    report |= {f"val_{name}": value for name, value in means.result().items()}
                if history.add(report, maximize) or validation is None:
                    best = devices.one_copy(state[:2])
                display.finish(report)
                if store:
                    store.save((state, best), history)
        good = best
    finally:
        nnx.update(model, *devices.local(good))
    return history


def _check_step(before: nnx.State, after: nnx.State, step: int) -> None:
    pairs = zip(*jax.device_get([jax.tree.leaves(before), jax.tree.leaves(after)]))
    if not all((np.isfinite(new) | (new == old)).all() for old, new in pairs):
        raise Error(
            f"the gradient is not finite at step {step}, so the model keeps the weights from "
            "before it: lower the learning rate, and look in the loss for a norm, a root or a "
            "logarithm of 0"
        )


class _Means:
    """Metrics averaged over samples, since batches differ in size."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = {}
        self._count = 0

    def add(self, metrics: Mapping[str, Array], batch: Any) -> dict[str, float]:
        values = {name: float(value) for name, value in jax.device_get(metrics).items()}
        size = (*np.shape(jax.tree.leaves(batch)[0]), 1)[0]
        self._sums = {name: self._sums.get(name, 0) + x * size for name, x in values.items()}
        self._count += size
        return values

    def result(self) -> dict[str, float]:
        if not self._count:
            raise Error("there are no batches")
        return {name: total / self._count for name, total in self._sums.items()}
