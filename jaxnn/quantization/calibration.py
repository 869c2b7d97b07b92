"""The range that int8 should cover in each blob, from one pass over samples."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import jax
import numpy as np

from jaxnn.core import Feeds, Graph, NetWeights, calling
from jaxnn.core.execution import execute
from jaxnn.errors import Error, located
from jaxnn.layers.integer.int8 import LARGEST

_BINS = 2048
_COVERED = 0.9999
_KL_FLOOR = 1e-4
"""Added to each bin, as in ncnn2table, so that empty ones do not decide."""


class Histogram:
    """Of magnitudes other than 0. To take larger ones, it merges pairs of its bins."""

    def __init__(self) -> None:
        self.largest, self._top, self._counts = 0.0, 0.0, np.zeros(4 * _BINS)

    def add(self, values: np.ndarray) -> None:
        sizes = abs(values[values != 0]).astype(float)
        if not np.isfinite(largest := sizes.max(initial=0)):
            raise Error("has values that are not finite")
        self.largest = max(self.largest, largest)
        self._top = self._top or largest
        while self._top < largest:
            merged = self._counts[::2] + self._counts[1::2]
            self._top, self._counts = 2 * self._top, np.append(merged, 0 * merged)
        if largest:
            bins = (sizes * (len(self._counts) / self._top)).astype(np.intp)
            last = len(self._counts) - 1
            self._counts += np.bincount(bins.clip(max=last), minlength=last + 1)

    def cumulative(self) -> np.ndarray:
        """The share below each edge of `_BINS` bins that end at the largest magnitude."""
        edges = np.linspace(0, self._top, len(self._counts) + 1)
        below = np.append(0, self._counts.cumsum()) / self._counts.sum()
        return np.append(np.interp(np.linspace(0, self.largest, _BINS + 1)[:-1], edges, below), 1)


def _percentile(below: np.ndarray) -> int:
    return int(np.searchsorted(below, _COVERED))


def _kl(below: np.ndarray) -> int:
    """The cut at which the clipped histogram is most like itself in 128 bins (Migacz, 2017)."""

    def divergence(bins: int) -> float:
        edges, coarse = np.arange(bins + 1), np.linspace(0, bins, LARGEST + 2)
        clipped = np.diff(np.append(below[:bins], 1)) + _KL_FLOOR
        levels = np.interp(coarse, edges, below[: bins + 1])
        blurred = np.diff(np.interp(edges, coarse, levels)) + _KL_FLOOR
        return clipped @ np.log(clipped / blurred)

    return min(range(LARGEST + 1, _BINS + 1, 8), key=divergence)


METHODS: dict[str, Callable[[np.ndarray], int]] = {
    "minmax": lambda _: _BINS,
    "percentile": _percentile,
    "kl": _kl,
}
"""From a cumulative histogram to the number of bins to cover."""


def activation_scales(
    graph: Graph, weights: NetWeights, samples: Iterable[Feeds], blobs: Sequence[str], method: str
) -> dict[str, float]:
    """A blob that is always zero gets the scale 1."""
    histograms = {name: Histogram() for name in blobs}
    names = [*histograms, *graph.outputs]  # With the outputs, every layer checks the shapes.
    run = jax.jit(partial(execute, graph, names=names))
    weights = jax.device_put(weights)
    for index, feeds in enumerate(samples):
        with located(f"sample {index}"), calling.explained(graph, feeds, names):
            for (name, histogram), values in zip(histograms.items(), run(weights, feeds)):
                with located(f"blob {name!r}"):
                    histogram.add(np.asarray(values))
    return {
        name: LARGEST * _BINS / METHODS[method](h.cumulative()) / h.largest
        if h.largest > 1e-20
        else 1.0
        for name, h in histograms.items()
    }
