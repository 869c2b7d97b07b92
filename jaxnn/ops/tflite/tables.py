"""The tables by which LiteRT applies a function to integers. They are made on the host."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.core import Tensor
from jaxnn.layers.integer.rounding import round_half_away

Function = Callable[[Any], Any]


def single(function: Function, x: np.ndarray) -> np.ndarray:
    """Rounded once, as C's float functions nearly always are, and NumPy's often are not."""
    return function(x.astype(np.float64)).astype(np.float32)


def every_step(tensor: Tensor) -> np.ndarray:
    low, high = tensor.limits()
    return np.arange(low, high + 1)


def look_up(table: np.ndarray, centered: Array, tensor: Tensor) -> Array:
    """`table` has an entry for each of `every_step(tensor)`."""
    entries = np.nan_to_num(table).clip(-(2**24), 2**24).astype(np.int32)
    return jnp.take(entries, centered - tensor.limits()[0], mode="clip")


def of_function(function: Function, x: Tensor, y: Tensor) -> np.ndarray:
    with np.errstate(all="ignore"):
        if x.bits == 8:
            return round_half_away(function(x.real(every_step(x))) * (1 / y.scale))
        (low, high), (least, most) = (map(t.real, t.limits()) for t in (x, y))
        return interpolated(function, low, high, np.float32(2**16) / (most - least))


def interpolated(function: Function, low: Any, high: Any, gain: Any) -> np.ndarray:
    """For all of int16, between 513 samples. Each is moved to halve the error at its midpoint."""
    step = (high - low) / 512
    points = low + np.arange(513, dtype=step.dtype) * step
    values = function(points) * gain
    samples = round_half_away(values)
    halfway = round_half_away((values[1:] + samples[:-1].astype(values.dtype)) / 2)
    error = halfway - round_half_away(function(points[:-1] + step / 2) * gain)
    samples[:-1] -= round_half_away(error / 2)
    knots = np.nan_to_num(samples).clip(-(2**15), 2**15 - 1).astype(np.int64)
    index, offset = np.divmod(np.arange(2**16), 128)
    return knots[index] + ((np.diff(knots)[index] * offset + 64) >> 7)


def sigmoid16(x: Tensor, *, tanh: bool) -> np.ndarray:
    """For all of int16: both functions come from 256 samples of the sigmoid, 1 / 24 apart."""
    curve = 2**16 / (1 + np.exp(-np.arange(-1, 257) / 24))
    knots = np.rint(curve[1:-1] - np.diff(curve, 2) / 16).astype(np.int64)
    knots[-1] = 2**16 - 1
    exponent = np.log2(x.scale) + 12
    if abs(exponent - round(exponent)) < 1e-3 and round(exponent) in (0, tanh):
        multiplier, shift = 3 << round(exponent), 0
    else:
        real, shift = float(x.scale) * 4096 * 3, 0
        while real <= 32767 / 2 and shift <= 30:
            real, shift = real * 2, shift + 1
        multiplier = int(min(real, 2**31))
    t = (every_step(x) * multiplier + (1 << shift >> 1)) >> shift
    places = 8 if tanh else 9
    index, offset = np.divmod(abs(t), 2**places)
    first = index.clip(max=254)
    y = (knots[first] << places) + offset * (knots[first + 1] - knots[first])
    if tanh:
        y = np.where(index > 254, 0xFFFF << 8, y) - 2**23
        return np.where(t >= 0, y + 128, 127 - y) >> 8
    y = np.where(index > 254, 0x7FFF << 10, y)
    return np.where(t >= 0, y + 512, 2**25 - y + 511) >> 10
