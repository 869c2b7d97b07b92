"""Resizing of `(batch, h, w, channels)`."""

import itertools
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.core.named_calls import named_call
from jaxnn.errors import Error, Limit
from jaxnn.layers import cpu
from jaxnn.layers.integer.rounding import round_half_away
from jaxnn.layers.resize import take
from jaxnn.ops.tflite.declaration import Movement, Operator
from jaxnn.ops.tflite.operands import Index, Real, vector

_ORIGINS = {(False, False): "edges", (True, False): "corners", (False, True): "centers"}
"""What the two grids have in common, by `align_corners` and `half_pixel_centers`."""


class Resize(Operator, abstract=True):
    align_corners: bool = False
    half_pixel_centers: bool = False

    def axes(self, x: Array, size: Array) -> Iterator[tuple[int, int, int]]:
        wanted = vector(size, 2)
        if x.ndim != 4 or min(wanted) < 1:
            raise Error(f"cannot resize to {wanted}")
        Limit.AXIS.check(max(wanted))
        return zip((1, 2), x.shape[1:], wanted)

    def ratio(self, old: int, new: int) -> tuple[int, int]:
        return (old - 1, new - 1) if self.align_corners and new > 1 else (old, new)

    def centers(self, old: int, new: int) -> np.ndarray:
        step = np.divide(*self.ratio(old, new), dtype=np.float32)
        return (np.arange(new, dtype=np.float32) + np.float32(self.half_pixel_centers / 2)) * step

    def points(self, old: int, new: int) -> np.ndarray:
        """Where each new pixel is read from."""
        raise NotImplementedError

    def along(self, x: Array, points: np.ndarray, axis: int) -> Array:
        """The values at some points of one axis."""
        raise NotImplementedError

    def resized(self, x: Array, size: Array, *, linear: bool) -> Array:
        points = [self.points(old, new) for _, old, new in self.axes(x, size)]

        def resample(x: Array) -> Array:
            return self.along(self.along(x, points[0], 1), points[1], 2)

        origin = _ORIGINS.get((self.align_corners, self.half_pixel_centers))
        return named_call("resample", resample, x, points=points, linear=linear, origin=origin)


class RESIZE_NEAREST_NEIGHBOR(Resize, Movement):
    def points(self, old: int, new: int) -> np.ndarray:
        rounded = (round_half_away if self.align_corners else np.floor)(self.centers(old, new))
        return rounded.astype(int).clip(0, old - 1)

    def along(self, x: Array, points: np.ndarray, axis: int) -> Array:
        return take(x, points, axis)

    def compute(self, x: Array, size: Index) -> Array:
        return self.resized(x, size, linear=False)


def _along(weights: np.ndarray, axis: int) -> np.ndarray:
    return np.expand_dims(weights, tuple(range(1, 4 - axis)))


class RESIZE_BILINEAR(Resize):
    def points(self, old: int, new: int) -> np.ndarray:
        return self.centers(old, new) - np.float32(self.half_pixel_centers / 2)

    def along(self, x: Array, points: np.ndarray, axis: int) -> Array:
        first, fraction = np.divmod(points, 1)
        low, high = (take(x, first.astype(int) + offset, axis) for offset in (0, 1))
        return low + (high - low) * _along(fraction, axis).astype(x.dtype)

    def compute(self, x: Real, size: Index) -> Array:
        return self.resized(x, size, linear=True)

    def integers(self, x: Array, size: Array) -> Array:
        raw = x + self.ins[0].zero_point
        resized = self._in_floats if self.out.dtype == "uint8" else self._in_fixed_point
        return resized(raw, size) - self.out.zero_point

    def _in_floats(self, x: Array, size: Array) -> Array:
        taps = []
        for axis, old, new in self.axes(x, size):
            points = self.points(old, new)
            low, high = np.floor(points).clip(0), np.ceil(points)
            taps.append([(axis, low, 1 - (points - low)), (axis, high, points - low)])
        total = jnp.float32(0)
        for pair in itertools.product(*taps[::-1]):  # In LiteRT's order, and without fused steps.
            term = x.astype(jnp.float32)
            for axis, indices, weights in pair[::-1]:
                term = take(cpu.stored(term), indices.astype(int), axis) * _along(weights, axis)
                term = jnp.minimum(term, 2**24)  # It only keeps XLA from merging the next step.
            total += term
        return (total + 0.5).astype(jnp.int32)

    def _in_fixed_point(self, x: Array, size: Array) -> Array:
        parts = [x >> 8, x & 0xFF]  # Apart, so that 20 more bits fit.
        for axis, old, new in self.axes(x, size):
            above, below = self.ratio(old, new)
            step = (1024 * above + below // 2) // below
            points = np.arange(new) * step + (step // 2 - 512) * self.half_pixel_centers
            low = np.maximum(points, 0) // 1024
            high, weight = (
                (points + 1023) // 1024,
                _along((points - 1024 * low).astype(np.int32), axis),
            )
            parts = [
                take(p, low, axis) * (1024 - weight) + take(p, high, axis) * weight for p in parts
            ]
        coarse, fine = parts
        whole, fraction = (
            (coarse >> 12) + (rest := ((coarse & 0xFFF) << 8) + fine) // 2**20,
            rest % 2**20,
        )
        return whole + (fraction + (whole >= 0) > 2**19)
