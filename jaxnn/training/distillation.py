"""Tunes a net toward another's outputs, which needs no labels."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxnn.core import Feeds, calling
from jaxnn.errors import Error, located
from jaxnn.net import Net, derive
from jaxnn.passes.logits import up_to_logits
from jaxnn.training.fit import fit
from jaxnn.training.optimizer import relative_adam
from jaxnn.variables.kinds import ActivationScale

BATCH_SIZE, STEPS, RATE = 8, 600, 3e-3
_INT8_RATE, _INT4_RATE = 5e-5, 1e-3
"""A weight must move by half a step to change at all, and four bits have long steps."""
STUDENT = nnx.All(nnx.PathContains("student"), (nnx.Param, ActivationScale))
_ROUNDS = 5
_HELD_OUT_EVERY, _MOST_HELD_OUT = 8, 64


class Varied(ABC):
    """Samples that can be augmented for training."""

    @abstractmethod
    def varied(self, index: int, rng: np.random.Generator) -> Any: ...


class Pair(nnx.Module):
    """`batch` gives the variances by which the teacher's outputs are weighed."""

    def __init__(self, student: Net, teacher: Net, batch: Any) -> None:
        self.student, self.teacher = student, teacher
        outputs = _reals(teacher, jax.vmap(teacher)(batch))
        self.variances = tuple(float(y.var()) + 1e-12 for y in outputs)

    def difference(self, outputs: Any, batch: Any) -> Array:
        """The mean squared error of each of the student's outputs as a fraction of its variance."""
        pairs = zip(
            _reals(self.student, outputs), _reals(self.teacher, jax.vmap(self.teacher)(batch))
        )
        errors = [jnp.mean((a - b) ** 2) / spread for (a, b), spread in zip(pairs, self.variances)]
        return jnp.mean(jnp.stack(errors))


def _reals(net: Net, outputs: Any) -> list[Array]:
    """In the net's order."""
    ys = [outputs[name] for name in net.outputs] if isinstance(outputs, dict) else outputs
    return [y for y in jax.tree.leaves(ys) if jnp.issubdtype(y.dtype, jnp.floating)]


def _loss(pair: Pair, batch: Feeds) -> Array:
    return pair.difference(jax.vmap(pair.student)(batch), batch)


def held_out(count: int) -> np.ndarray:
    """The samples that are not trained on, unless there are too few."""
    held = np.arange(count)[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY][:_MOST_HELD_OUT]
    return held if len(held) else np.arange(count)


def distill(
    net: Net,
    teacher: Net,
    samples: Iterable[Any],
    *,
    steps: int = STEPS,
    batch_size: int = BATCH_SIZE,
    rate: float | None = None,
    seed: int = 0,
    checkpoints: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Net:
    """A new net, tuned to give the teacher's outputs. It wins back what `prune` or int8 costs.

    It compares logits, and the inputs of a detection layer. Every eighth sample is held out, and
    the result is the net that does best on those, which may be `net` as it was. Of a net with
    LoRA, only the adapters train. Of an int8 net for ncnn or TFLite, the scales of the blobs
    do too.

    Args:
        teacher: The net that it was made from.
        samples: Inputs of one size. A sequence is read as needed, and another iterable into memory.
        rate: The size of a step, as a fraction of the size of a layer's weights. By default,
            1e-3 for a net with kernels of four bits, 5e-5 for other integers, and 3e-3 for floats.
        checkpoints: A folder from which the same call resumes.

    >>> jaxnn.distill(jaxnn.prune(net, xs), net, xs, steps=1, progress=False).outputs
    ('prob',)
    """
    graph = net.graph
    if rate is None:
        stored = (graph.dialect.storage_name(n, w) for n in graph.nodes for w in n.op.weights())
        rate = RATE if not graph.is_rounded else _INT4_RATE if "int4" in stored else _INT8_RATE
    student = derive(net, up_to_logits(graph))
    ends = teacher.outputs == net.outputs  # A conversion between types may rename the logits.
    teacher = derive(teacher, up_to_logits(teacher.graph))
    student.eval()  # The statistics of a small batch would only add noise.
    teacher.eval()
    with located(graph.source):
        if teacher.inputs != net.inputs or not (ends or teacher.outputs == student.outputs):
            raise Error("has other inputs or outputs than its teacher")
        if min(steps, batch_size) < 1 or not rate > 0:
            raise Error("needs a positive number of steps, batch size and rate")
        pool = samples if isinstance(samples, Sequence) else list(calling.each(graph, samples))
        shapes = jax.tree.map(np.shape, next(calling.each(graph, pool)))

    def batches(order: np.ndarray, read: Callable[[int], Any]) -> Iterator[Feeds]:
        for indices in order.reshape(-1, batch_size):
            with located(graph.source):
                feeds = list(calling.each(graph, list(map(read, indices))))
                if any(jax.tree.map(np.shape, each) != shapes for each in feeds):
                    raise Error("distilling needs samples of one shape")
            yield jax.tree.map(lambda *xs: np.stack(xs), *feeds)

    held, rounds = held_out(len(pool)), min(_ROUNDS, steps)
    used = np.setdiff1d(np.arange(len(pool)), held) if len(held) < len(pool) else held
    rng = np.random.default_rng(seed)
    orders = [np.resize(rng.permutation(used), steps // rounds * batch_size) for _ in range(rounds)]

    def of_round(index: int) -> Iterator[Feeds]:
        if not isinstance(pool, Varied):
            return batches(orders[index], pool.__getitem__)
        return batches(
            orders[index], partial(pool.varied, rng=np.random.default_rng((seed, index)))
        )

    whole = np.resize(held, -(-len(held) // batch_size) * batch_size)
    validation = list(batches(whole, pool.__getitem__))
    pair, measure = Pair(student, teacher, validation[0]), jax.jit(_loss)
    before = np.mean([measure(pair, batch) for batch in validation])
    has_adapters = bool(nnx.state(student, nnx.LoRAParam))
    history = fit(
        pair,
        of_round,
        _loss,
        relative_adam(rate, steps),
        epochs=rounds,
        validation=validation,
        trainable=nnx.All(STUDENT, nnx.LoRAParam) if has_adapters else STUDENT,
        checkpoints=checkpoints,
        chunked=True,
        progress=progress,
    )
    tuned = derive(net, graph)
    if min(epoch["val_loss"] for epoch in history.epochs) < before:
        nnx.update(tuned, nnx.state(student))
    return derive(tuned, graph)  # This puts TFLite's scales into the graph.
