"""Resizing without anti-aliasing, as mobile runtimes do it."""

from collections.abc import Sequence
from functools import reduce
from typing import Literal, TypeVar, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.errors import Limit, quoted, require
from jaxnn.layers.arithmetic import floating
from jaxnn.layers.windows import leading

Method = Literal["nearest", "linear", "cubic"]
Fraction = TypeVar("Fraction", np.ndarray, Array)


def interpolation_weights(t: Fraction, method: Method) -> dict[int, Fraction]:
    """The weight of each neighbour, by offset, for a point `t` of the way from 0 to 1."""
    if method == "linear":
        return {0: 1 - t, 1: t}
    a = -0.75  # Keys' cubic, with OpenCV's and PyTorch's coefficient.
    near = {i: ((a + 2) * d - (a + 3)) * d * d + 1 for i, d in ((0, t), (1, 1 - t))}
    far = {i: a * (((d - 5) * d + 8) * d - 4) for i, d in ((-1, 1 + t), (2, 2 - t))}
    return near | far


def resize(
    x: Array,
    size: int | Sequence[int],
    method: Method = "linear",
    *,
    align_corners: bool = False,
    steps: Sequence[float] | None = None,
) -> Array:
    """Resizes the leading axes of `x`, as from `(*spatial, channels)` to `(*size, channels)`.

    `steps` is the distance in `x` between two output pixels, by default the ratio of the sizes.
    Nearest takes the pixel at or before `index * step`, and ignores `align_corners`.

    >>> resize(jnp.array([0.0, 4.0]), [4]).tolist()
    [0.0, 1.0, 3.0, 4.0]
    """
    require(
        method in get_args(Method), f"has no method {method!r}, only {quoted(get_args(Method))}"
    )
    Limit.AXIS.check(max(size := leading(size, x)))  # The host computes a table for each axis.
    x = x if method == "nearest" else floating(x)
    steps = steps or [old / new for old, new in zip(x.shape, size)]
    for axis in reversed(range(len(size))):
        old, index = x.shape[axis], np.arange(size[axis])
        if method == "nearest":
            # In float32, whose rounding decides the pixel at an exact multiple.
            indices = (index.astype(np.float32) * np.float32(steps[axis])).astype(int)
            x = take(x, indices, axis)
            continue
        if align_corners:
            points = np.float32(index * ((old - 1) / max(len(index) - 1, 1)))
        else:
            points = np.float32((index + 0.5) * steps[axis] - 0.5)
        indices = np.floor(points).astype(int)
        trailing = tuple(range(1, x.ndim - axis))
        terms = [
            take(x, indices + offset, axis) * np.expand_dims(weight, trailing).astype(x.dtype)
            for offset, weight in interpolation_weights(points - indices, method).items()
        ]
        x = reduce(jnp.add, terms)
    return x


def take(x: Array, indices: np.ndarray, axis: int) -> Array:
    """Gathers along an axis, repeating the edge beyond it."""
    indices = indices.clip(0, x.shape[axis] - 1)
    factor = len(indices) // x.shape[axis]
    if np.array_equal(indices, np.arange(x.shape[axis]).repeat(factor)):
        return jnp.repeat(x, factor, axis)  # A broadcast, which is cheaper both ways.
    return jnp.take(x, indices, axis, mode="clip")
