"""Tunes an int8 net toward the float net's outputs, which needs no labels."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxnn.core import Feeds, calling
from jaxnn.errors import Error, located
from jaxnn.net import Net, derived, unpack
from jaxnn.passes.logits import smooth_part
from jaxnn.quantization.quantize import check_int8
from jaxnn.training.fit import fit
from jaxnn.training.optimizer import relative_adam
from jaxnn.variables.kinds import ActivationScale

BATCH_SIZE, STEPS = 8, 600
_ROUNDS = 5
_HELD_OUT_EVERY, _MOST_HELD_OUT = 8, 64


class _Pair(nnx.Module):
    def __init__(self, student: Net, teacher: Net, batch: Feeds) -> None:
        self.student, self.teacher = student, teacher
        self.variances = tuple(float(y.var()) + 1e-12 for y in _outputs(teacher, batch))


def distill(
    net: Net,
    teacher: Net,
    samples: Iterable[Any],
    *,
    steps: int = STEPS,
    batch_size: int = BATCH_SIZE,
    rate: float = 5e-5,
    seed: int = 0,
    progress: bool = True,
) -> Net:
    """A new int8 net, whose weights and activation scales are tuned to give the teacher's outputs.

    It compares logits, and the inputs of a detection layer. Every eighth sample is held out, and
    the result is the net that does best on those, which may be `net` as it was.

    Args:
        net: An int8 net. In TFLite's, the scales stay as they are.
        teacher: The float net that it was made from.
        samples: Inputs of one size. A sequence is read as needed, and another iterable into memory.
        rate: The size of a step, as a fraction of the size of a layer's weights.

    >>> int8 = jaxnn.quantize(net, xs, method="minmax")
    >>> distill(int8, net, xs, steps=1, progress=False).outputs
    ('prob',)
    """
    graph, weights = unpack(net)
    check_int8(graph)
    student = derived(smooth_part(graph), weights)
    ends = teacher.outputs == net.outputs  # A conversion between types may rename the logits.
    teacher = derived(smooth_part(unpack(teacher)[0]), unpack(teacher)[1])
    with located(graph.source):
        if teacher.inputs != net.inputs or not (ends or teacher.outputs == student.outputs):
            raise Error("has other inputs or outputs than its teacher")
        if min(steps, batch_size) < 1 or not rate > 0:
            raise Error("needs a positive number of steps, batch size and rate")
        pool = samples if isinstance(samples, Sequence) else list(calling.each(graph, samples))
        shapes = jax.tree.map(np.shape, next(calling.each(graph, pool)))

    def batches(order: np.ndarray) -> Iterator[Feeds]:
        for indices in order.reshape(-1, batch_size):
            with located(graph.source):
                feeds = list(calling.each(graph, [pool[i] for i in indices]))
                if any(jax.tree.map(np.shape, each) != shapes for each in feeds):
                    raise Error("distilling needs samples of one shape")
            yield jax.tree.map(lambda *xs: np.stack(xs), *feeds)

    everything, rng = np.arange(len(pool)), np.random.default_rng(seed)
    held = everything[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY][:_MOST_HELD_OUT]
    used, held = np.setdiff1d(everything, held), held if len(held) else everything
    validation = list(batches(np.resize(held, -(-len(held) // batch_size) * batch_size)))
    rounds = min(_ROUNDS, steps)
    count = steps // rounds * batch_size
    pair, measure = _Pair(student, teacher, validation[0]), jax.jit(_loss)
    before = np.mean([measure(pair, batch) for batch in validation])
    history = fit(
        pair,
        lambda _: batches(np.resize(rng.permutation(used), count)),
        _loss,
        relative_adam(rate, steps),
        epochs=rounds,
        validation=validation,
        trainable=nnx.All(nnx.PathContains("student"), (nnx.Param, ActivationScale)),
        chunked=True,
        progress=progress,
    )
    if min(epoch["val_loss"] for epoch in history.epochs) < before:
        weights = {**weights, **unpack(student)[1]}
    return derived(graph, weights)


def _loss(pair: _Pair, batch: Feeds) -> Array:
    """The mean squared error of each output as a fraction of its variance, averaged."""
    ours, theirs = (_outputs(net, batch) for net in (pair.student, pair.teacher))
    errors = [jnp.mean((a - b) ** 2) / spread for a, b, spread in zip(ours, theirs, pair.variances)]
    return jnp.mean(jnp.stack(errors))


def _outputs(net: Net, batch: Feeds) -> list[Array]:
    """The real ones, in the net's order."""
    ys = jax.vmap(net)(batch)
    return [ys[name] for name in net.outputs if jnp.issubdtype(ys[name].dtype, jnp.floating)]
