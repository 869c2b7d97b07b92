"""Running an image-to-image model on a large photo, a tile at a time."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

TILE = 256
_OVERLAP = 16
"""The pixels at each side of a tile whose results are dropped, as they have seen its border."""


class Tiling(NamedTuple):
    """A model gives `scale * (size - 2 * margin)` pixels."""

    scale: int
    margin: int

    def tile_for(self, size: Sequence[int]) -> list[int]:
        """Models that crop are U-shaped, and need a multiple of 4."""
        step = 4 if self.margin else 1
        return [min(TILE, -(-(n + 2 * self.margin) // step) * step) for n in size]


def tiling_of(output_size: Callable[[int], int], size: int, *, fixed: bool) -> Tiling | None:
    """None if the scale or the margin is no whole number."""
    scale = output_size(size) / size if fixed else (output_size(size + 32) - output_size(size)) / 32
    margin = (size - output_size(size) / scale) / 2 if scale >= 1 else -1
    return Tiling(int(scale), int(margin)) if scale % 1 == margin % 1 == 0 <= margin else None


def in_tiles(
    function: Callable[[np.ndarray], np.ndarray],
    photo: np.ndarray,
    tile: Sequence[int],
    tiling: Tiling,
) -> np.ndarray:
    """The result covers the whole photo, whose edges are repeated where the model crops."""
    scale, margin = tiling
    widths = [(margin, max(margin, n - margin - size)) for n, size in zip(tile, photo.shape)]
    padded = np.pad(photo, [*widths, (0, 0)], "edge")
    height, width = ((n - 2 * margin) * scale for n in padded.shape[:2])
    result = np.zeros(0)
    starts = (_starts(n, size, margin) for n, size in zip(tile, padded.shape))
    for (top, up), (left, aside) in itertools.product(*starts):
        y = function(padded[top : top + tile[0], left : left + tile[1]])
        if not result.size:
            result = np.zeros((height, width, *y.shape[2:]), y.dtype)
        part = y[up * scale :, aside * scale :]
        result[(top + up) * scale :, (left + aside) * scale :][: len(part), : part.shape[1]] = part
    return result[: len(photo) * scale, : photo.shape[1] * scale]


def _starts(tile: int, size: int, margin: int) -> list[tuple[int, int]]:
    """Where each tile begins, and how much of its result the one before it has done better."""
    overlap = min(_OVERLAP, (tile - 2 * margin) // 4)
    starts = [*range(0, size - tile, tile - 2 * (margin + overlap)), size - tile]
    return [(start, overlap if start else 0) for start in starts]


def enlarged(x: Any, tiling: Tiling) -> Any:
    """The part of an input that its result covers, with each pixel repeated."""
    scale, margin = tiling
    return (
        x[margin : len(x) - margin, margin : x.shape[1] - margin].repeat(scale, 0).repeat(scale, 1)
    )
