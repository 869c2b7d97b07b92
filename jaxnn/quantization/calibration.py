"""The range that int8 should cover in each blob, from one pass over samples."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import jax
import numpy as np

from jaxnn.core import Feeds, Graph, NetWeights, state
from jaxnn.core.execution import Value
from jaxnn.core.stepping import Blobs, Stepper
from jaxnn.errors import located
from jaxnn.layers.integer.int8 import LARGEST
from jaxnn.passes.logits import up_to_logits
from jaxnn.quantization import effects
from jaxnn.quantization.histograms import RULES, Histogram

METHODS = "auto", *RULES
_SHARES = 0.84 ** np.arange(1, 11)
"""Of a blob's largest magnitude: the other limits that "auto" tries."""
_LOW_SHARES = 0.6, 0.35, 0.2
"""It also tries to clip the negative side alone, which an activation may make irrelevant."""
_FEWEST, _MOST, _ELEMENTS = 8, 64, 2**27
"""It measures on as many samples as have so many elements in their blobs."""


def activation_ranges(
    graph: Graph,
    weights: NetWeights,
    samples: Iterable[Feeds],
    blobs: Sequence[str],
    method: str,
    *,
    symmetric: bool,
) -> dict[str, tuple[float, float]]:
    """The least and the greatest value of each. The two include 0."""
    histograms, kept = {name: Histogram() for name in blobs}, Reservoir()
    stepper = Stepper(graph, weights, blobs)

    def count(name: str, x: Value) -> Value:
        if name in histograms:
            with located(f"blob {name!r}"):
                histograms[name].add(np.asarray(x.data))
        return x

    for index, start in enumerate(stepper.starts(samples)):
        with located(f"sample {index}"):
            stepper.forward(start, count)
        elements = sum(h.size for h in histograms.values()) // (index + 1) + 1
        kept.add(start, int(np.clip(_ELEMENTS // elements, _FEWEST, _MOST)))
    rules = list(RULES) if method == "auto" else [method]
    options = {name: _candidates(h, rules, symmetric) for name, h in histograms.items()}
    chosen = dict.fromkeys(options, 0)
    if method == "auto" and options:
        to_logits = Stepper(up_to_logits(graph), weights)
        chosen = effects.best(to_logits, kept.samples, options, len(rules))
    return {name: tuple(ranges[chosen[name], :2].tolist()) for name, ranges in options.items()}


def streamed(graph: Graph, weights: NetWeights, samples: Iterable[Feeds]) -> Iterator[Feeds]:
    """A model with variables gets the samples as the frames of one stream."""
    if not graph.state:
        yield from samples
        return
    now, step = state.initial(graph, weights), jax.jit(partial(state.step, graph))
    for feeds in samples:
        yield {**feeds, **{v.first: now[v.name] for v in graph.state}}
        now, _ = step(weights, now, feeds)


def _candidates(histogram: Histogram, rules: Sequence[str], symmetric: bool) -> np.ndarray:
    """A row for each range, with its ends and its step. Those of the rules come first."""
    reaches = np.append([histogram.reach(rule) for rule in rules], histogram.largest * _SHARES)
    ranges, low, high = np.stack([-reaches, reaches], 1), histogram.low, histogram.high
    if not symmetric:
        ranges = np.vstack([ranges.clip(low, high), [(low * share, high) for share in _LOW_SHARES]])
    steps = np.diff(ranges).clip(1e-20) / (2 * LARGEST if symmetric else 255)
    return np.hstack([ranges, steps])


class Reservoir:
    """An even choice among samples that go by once."""

    def __init__(self) -> None:
        self.samples: list[Blobs] = []
        self._rng, self._seen = np.random.default_rng(0), 0

    def add(self, start: Blobs, room: int) -> None:
        self._seen += 1
        if len(self.samples) < room:
            self.samples.append(start)
        elif (place := self._rng.integers(self._seen)) < len(self.samples):
            self.samples[place] = start
