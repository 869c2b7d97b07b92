"""Reading an array at positions that are themselves computed."""

import itertools
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.layers.arithmetic import floating, wide
from jaxnn.layers.linear import dense
from jaxnn.layers.resize import Method, interpolation_weights
from jaxnn.layers.shapes import expect, expect_per_channel
from jaxnn.layers.windows import Sizes, per_axis

Border = Literal["zeros", "edge", "reflect"]


def grid_sample(
    x: Array,
    grid: Array,
    method: Method = "linear",
    *,
    border: Border = "zeros",
    align_corners: bool = False,
) -> Array:
    """Samples `(*spatial, channels)` at `grid`, `(..., len(spatial))`, giving `(..., channels)`.

    Coordinates run from -1 to 1, and come with the last spatial axis first: x, y, z.
    Reflection folds once at each end, and beyond that acts as the edge or as zeros.

    >>> grid_sample(jnp.array([[[0.0], [4.0]]]), jnp.zeros((1, 2))).tolist()
    [[2.0]]
    """
    expect("grid", grid, "...", x.ndim - 1)

    def confine(point: Array, size: int) -> Array:
        if border == "reflect" and align_corners:
            return size - 1 - abs(abs(point) - (size - 1))
        if border == "reflect":
            point = size - abs(abs(point + 0.5) - size) - 0.5
        return point if border == "zeros" else jnp.clip(point, 0, size - 1)

    points = [
        (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
        for unit, size in zip(jnp.unstack(wide(grid), axis=-1)[::-1], x.shape[:-1], strict=True)
    ]
    if method == "cubic":  # As in PyTorch, the border applies to each neighbour instead.
        return _sample(x, points, method, confine)
    return _sample(x, list(map(confine, points, x.shape)), method)


def deformable_convolution(
    x: Array,
    offsets: Array,
    kernel: Array,
    bias: Array | None = None,
    *,
    mask: Array | None = None,
    stride: int | Sizes = (1, 1),
    dilation: int | Sizes = (1, 1),
    origin: int | Sizes = (0, 0),
) -> Array:
    """A 2-D convolution whose taps are moved by `offsets`, and weighted by `mask`.

    `x` is `(h, w, in)`, the kernel `(*window, in, out)`, and the bias `(out,)`.
    `offsets` is `(out_h, out_w, taps * 2)`, with y before x, and `mask` is `(out_h, out_w, taps)`.
    The first window starts at `origin`, which is negative with padding.

    >>> offsets = jnp.zeros((3, 3, 18))
    >>> deformable_convolution(jnp.ones((5, 5, 2)), offsets, jnp.ones((3, 3, 2, 4))).shape
    (3, 3, 4)
    """
    expect("kernel", kernel, "h", "w", "in", "out")
    expect("x", x, "h", "w", kernel.shape[2])
    expect("offsets", offsets, "out_h", "out_w", 2 * kernel.shape[0] * kernel.shape[1])
    size = offsets.shape[:2]
    expect_per_channel((*size, offsets.shape[2] // 2), mask=mask)
    stride, dilation, origin = (per_axis(each, 2) for each in (stride, dilation, origin))
    shifts = wide(offsets).reshape(*size, -1, 2)
    places, indices = np.indices(size)[..., None], np.indices(kernel.shape[:2]).reshape(2, -1)
    points = [
        origin[axis] + places[axis] * stride[axis] + indices[axis] * dilation[axis] + shift
        for axis, shift in enumerate(jnp.unstack(shifts, axis=-1))
    ]
    patches = _sample(x, points, "linear")
    if mask is not None:
        patches = patches * mask[..., None]
    return dense(patches.reshape(*size, -1), kernel.reshape(-1, kernel.shape[-1]), bias)


def _sample(
    x: Array,
    points: Sequence[Array],
    method: Method,
    confine: Callable[[Array, int], Array] = lambda pixel, _: pixel,
) -> Array:
    """Interpolates at points given in pixels, one array for each axis. Outside `x` lie zeros."""
    x, neighbours = floating(x), []
    for point, size in zip(points, x.shape):
        base = jnp.floor(point + 0.5 if method == "nearest" else point)
        weights: Any = (
            {0: 1.0} if method == "nearest" else interpolation_weights(point - base, method)
        )
        indices = [confine(base + offset, size) for offset in weights]
        neighbours.append(
            [
                (jnp.clip(pixel, 0, size - 1).astype(int), weight * ((pixel >= 0) & (pixel < size)))
                for pixel, weight in zip(indices, weights.values())
            ]
        )
    total = jnp.zeros((), x.dtype)
    for corner in itertools.product(*neighbours):
        index, factors = zip(*corner)
        total += x[index] * reduce(jnp.multiply, factors)[..., None].astype(x.dtype)
    return total
