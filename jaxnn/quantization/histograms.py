"""A blob's values over many samples, and the rules that choose a range from those alone."""

import math
from collections.abc import Callable

import numpy as np

from jaxnn.errors import Error
from jaxnn.layers.integer.int8 import LARGEST

_BINS = 2048
_FIRST_COUNTED, _LEAST_COUNTED = 2**17, 2**14
"""Of a larger blob, only about so many values are counted, fewer for each further sample."""
_COVERED = 0.9999
_KL_FLOOR = 1e-4
"""Added to each bin, as in ncnn2table, so that empty ones do not decide."""
_OVERFLOWED = 1e30
"""TFLite's operators end at the largest float instead of infinity, and later ones scale that."""


def check_finite(largest: float) -> None:
    if not largest < _OVERFLOWED:
        raise Error(f"has values that are not finite, or have overflowed: {largest:g}")


class Histogram:
    """Of magnitudes other than 0. To take larger ones, it merges pairs of its bins."""

    def __init__(self) -> None:
        self.largest, self._top, self._counts = 0.0, 0.0, np.zeros(4 * _BINS)
        self.low = self.high = 0.0
        self.size = self._samples = 0

    def add(self, values: np.ndarray) -> None:
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
        check_finite(largest := max(-low, high))
        self.low, self.high = min(self.low, low), max(self.high, high)
        self.largest = max(self.largest, largest)
        self.size, self._samples = self.size + values.size, self._samples + 1
        stride = values.size // max(_FIRST_COUNTED // self._samples, _LEAST_COUNTED) or 1
        while math.gcd(stride, values.size) > 1:  # It must not stay within some of the channels.
            stride += 1
        counted = values.ravel()[self._samples % stride :: stride]
        sizes = abs(counted[counted != 0]).astype(float)
        self._top = self._top or largest
        while self._top < largest:
            merged = self._counts[::2] + self._counts[1::2]
            self._top, self._counts = 2 * self._top, np.append(merged, 0 * merged)
        if largest:
            bins = (sizes * (len(self._counts) / self._top)).astype(np.intp)
            last = len(self._counts) - 1
            self._counts += stride * np.bincount(bins.clip(max=last), minlength=last + 1)
            self._counts[int(largest / self._top * last)] += stride > 1  # The rest may all be 0.

    def reach(self, rule: str) -> float:
        """The largest magnitude to cover."""
        return self.largest and self.largest * RULES[rule](self.cumulative()) / _BINS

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


RULES: dict[str, Callable[[np.ndarray], int]] = {
    "minmax": lambda _: _BINS,
    "percentile": _percentile,
    "kl": _kl,
}
"""From a cumulative histogram to the number of bins to cover."""
