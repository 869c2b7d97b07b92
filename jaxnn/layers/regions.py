"""Pooling a region of `(h, w, channels)` to a grid. A region is x1, y1, x2, y2, in cells.

The region is data, so the size of a bin is not static. Each axis therefore gets a matrix
`(bins, cells)` that says what each bin takes from each cell.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxnn.layers.linear import einsum
from jaxnn.layers.windows import Sizes


def _offsets(length: Array, bins: int) -> tuple[Array, Array]:
    """The size of a bin, and the distance of each edge from the first."""
    # An edge on a cell's border must round as in C. Unhindered, XLA would multiply by the
    # reciprocal, and fuse the product with a later sum.
    size = length / lax.optimization_barrier(jnp.asarray(bins, length.dtype))
    return size, lax.optimization_barrier(jnp.arange(bins + 1) * size)


def _covered(edges: Array, cells: int, first: Array | int = 0) -> Array:
    places = jnp.arange(cells) - first
    return (jnp.floor(edges[:-1, None]) <= places) & (places < jnp.ceil(edges[1:, None]))


def _axes(x: Array, region: Array, size: Sizes) -> zip:
    return zip(region[1::-1], region[:1:-1], size, x.shape)


def roi_max_pool(x: Array, region: Array, size: Sizes) -> Array:
    """Fast R-CNN's pooling of a region of whole cells, ends included. An empty bin is 0."""
    rows, cols = (
        _covered(_offsets(jnp.maximum(high - low + 1, 1), bins)[1], cells, low)
        for low, high, bins, cells in _axes(x, region, size)
    )
    y = jnp.where(rows[:, :, None, None], x, -jnp.inf).max(1)
    y = jnp.where(cols[:, :, None], y[:, None], -jnp.inf).max(2)
    return jnp.where((rows.any(1)[:, None] & cols.any(1))[..., None], y, 0)


def position_sensitive_pool(x: Array, region: Array, size: Sizes) -> Array:
    """R-FCN's pooling: each bin is the mean of channels of its own."""
    masks = (
        _covered(low + _offsets(jnp.maximum(high - low, 0.1), bins)[1], cells)
        for low, high, bins, cells in _axes(x, region, size)
    )
    rows, cols = (mask / jnp.maximum(mask.sum(1, keepdims=True), 1) for mask in masks)
    return einsum("ih,jw,hwcij->ijc", rows, cols, x.reshape(*x.shape[:2], -1, *size))


def roi_align(
    x: Array, region: Array, size: Sizes, *, samples: int = 0, confine_bins: bool = False
) -> Array:
    """Mask R-CNN's pooling: the mean of `samples` interpolated points a bin along each axis.

    With 0 samples, there is about one for each cell. `confine_bins` starts each bin within `x`
    and leaves out those beyond it, where Detectron2 counts points beyond it as zero.
    """

    def weights(low: Array, high: Array, bins: int, cells: int) -> Array:
        length, offsets = _offsets(high - low, bins)
        edges = jnp.clip(low + offsets, 0, cells) if confine_bins else low + offsets
        starts = edges[:-1, None]
        extents = jnp.diff(edges)[:, None] if confine_bins else length
        count = jnp.maximum(samples or jnp.ceil(extents), 1)
        step = length / count
        index = jnp.arange(samples or 2 * cells + 5)
        if not samples:  # Points are over half a cell apart: skip those that lie before `x`.
            index += jnp.maximum(jnp.floor((-2 - starts) / jnp.maximum(step, 0.5)), 0)
        points = starts + (index + 0.5) * step
        inside = extents > 0 if confine_bins else (points >= -1) & (points <= cells)
        used = inside & (index < count) & ((extents > 0) | (samples > 0))
        distance = abs(jnp.clip(points, 0, cells - 1)[..., None] - jnp.arange(cells))
        return (jnp.maximum(1 - distance, 0) * (used / count)[..., None]).sum(1)

    rows, cols = (weights(*axis) for axis in _axes(x, region, size))
    return einsum("ih,jw,hwc->ijc", rows, cols, x)
