"""The fixed-point arithmetic of gemmlowp, on which TFLite's integer kernels are built.

A number of `bits` bits with `whole` integer bits stands for `raw / 2**(bits - 1 - whole)`. It is
held in an int32 whatever its width.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn.layers.integer import doubling
from jaxnn.layers.integer.sums import Sum, rounded_product


def split(multiplier: Any) -> tuple[np.ndarray, np.ndarray]:
    """A positive real number as a fraction of 2**31 that is at least a half, and an exponent.

    >>> [int(part) for part in split(0.375)]
    [1610612736, -1]
    """
    fraction, exponent = np.frexp(np.asarray(multiplier, np.float64))
    raw = np.floor(fraction * 2**31 + 0.5)
    raw, exponent = np.where(raw == 2**31, (raw / 2, exponent + 1), (raw, exponent))
    return (raw * (exponent >= -31)).astype(np.int32), (exponent * (exponent >= -31)).astype(
        np.int32
    )


def multiply(a: Any, b: Any, bits: int = 32) -> Array:
    """The product of two fractions, with ties going up."""
    return (a * b + 2**14) >> 15 if bits == 16 else doubling.product(a, b)


def shift_right(x: Any, places: Any) -> Array:
    """Divides by a power of two, with ties going away from zero."""
    mask = ~(jnp.int32(-1) << places)
    return (x >> places) + ((x & mask) > (mask >> 1) + (x < 0))


def shift_left(x: Array, places: Any, bits: int = 32) -> Array:
    """Multiplies by a power of two, and saturates."""
    largest = 2 ** (bits - 1) - 1
    limit = jnp.int32(largest) >> places
    return jnp.where(x > limit, largest, jnp.where(x < -limit, -largest - 1, x << places))


def scale(x: Any, fraction: Any, exponent: Any) -> Array:
    """Multiplies by a number that has been `split`. This rounds twice."""
    if isinstance(fraction, Array) or isinstance(exponent, Array) or np.min(fraction) < 0:
        product = multiply(x << jnp.maximum(exponent, 0), fraction)
        return shift_right(product, jnp.maximum(-exponent, 0))
    left, right = (np.maximum(n, 0).astype(np.int32) for n in (exponent, -exponent))
    x = jnp.asarray(x, jnp.int32)
    x = _in_halves(x << left if left.any() else x, fraction)
    # With at least one place, the same rounding takes fewer instructions.
    return (((x + (x >> 31)) >> (right - 1)) + 1) >> 1 if right.all() else shift_right(x, right)


def _in_halves(x: Array, fraction: Any) -> Array:
    """`multiply` by a positive constant. A step in 64 bits would halve all of a loop's vectors."""
    (x_high, x_low), (high, low) = ((n >> 16, n & 0xFFFF) for n in (x, np.int32(fraction)))
    middle = x_low * high + lax.shift_right_logical(x_low * low, np.int32(16)) + 2**14
    carried = lax.shift_right_logical(middle, np.int32(15))
    return x_high * (2 * high) + carried + ((x_high * low + (middle & 0x7FFF)) >> 15)


def rescale(x: Any, multiplier: Any) -> Array:
    return scale(x, *split(multiplier))


def rescale_wide(x: Sum, multiplier: Any) -> Array:
    """`rescale` for 64-bit sums, which keeps 15 bits of the multiplier and rounds once."""
    fraction, exponent = split(multiplier)
    short = np.minimum((fraction.astype(np.int64) + 2**15) >> 16, 2**15 - 1)
    return rounded_product(x, np.ldexp(short.astype(float), exponent - 15), as_double=False)


def _constant(value: float, whole: int = 0, bits: int = 32) -> int:
    raw = round(abs(value) * 2 ** (31 - whole))
    return int(
        math.copysign(min(raw if bits == 32 else (raw + 2**15) >> 16, 2 ** (bits - 1) - 1), value)
    )


def exp_of_negative(a: Array, whole: int, bits: int = 32) -> Array:
    """A polynomial within the last quarter, times a constant for each higher bit."""
    one, places = _constant(1, 0, bits), bits - 1 - whole
    last = (a & (2 ** (places - 2) - 1)) - 2 ** (places - 2)
    x = shift_left(last, whole, bits) + 2 ** (bits - 4)
    x2 = multiply(x, x, bits)
    higher = shift_right(multiply(x2, x2, bits), 2) + multiply(x2, x, bits)
    series = x + shift_right(multiply(higher, _constant(1 / 3, 0, bits), bits) + x2, 1)
    center = _constant(math.exp(-1 / 8), 0, bits)
    y = center + jnp.minimum(multiply(center, series, bits), one - center)
    for power in range(-2, min(whole, 5)):
        scaled = multiply(y, _constant(math.exp(-(2.0**power)), 0, bits), bits)
        y = jnp.where((last - a) & 2 ** (places + power), scaled, y)
    if whole > 5:
        y = jnp.where(a < -(2 ** (places + 5)), 0, y)
    return jnp.where(a == 0, one, y)


def _two_over_one_plus(a: Array, bits: int) -> Array:
    """By Newton's method, with two integer bits."""
    half = (a >> 1) + 2 ** (bits - 2)
    x = _constant(48 / 17, 2, bits) + multiply(half, _constant(-32 / 17, 2, bits), bits)
    for _ in range(3):
        x += shift_left(multiply(x, 2 ** (bits - 3) - multiply(half, x, bits), bits), 2, bits)
    return x


def one_over_one_plus(a: Array, bits: int = 32) -> Array:
    return shift_left(_two_over_one_plus(a, bits), 1, bits)


def reciprocal(x: Array, whole: int) -> tuple[Array, Array]:
    """Of a positive number: a fraction, and the places by which to shift it right."""
    zeros = lax.clz(x)
    return one_over_one_plus((x << zeros) & (2**31 - 1)), whole - zeros


def logistic16(a: Array, whole: int) -> Array:
    y = one_over_one_plus(exp_of_negative(-abs(a), whole, 16), 16)
    return jnp.where(a > 0, y, jnp.where(a < 0, 2**15 - 1 - y, 2**14))


def tanh16(a: Array, whole: int) -> Array:
    doubled = exp_of_negative(-abs(a), whole + 1, 16)
    return jnp.sign(a) * shift_left(_two_over_one_plus(doubled, 16) - 2**13, 2, 16)


def inverse_root(n: Array) -> tuple[Array, Array]:
    """`1 / sqrt(n)` of an integer, as `scale` takes it."""
    pairs = (lax.clz(n) - 1) // 2 - 1
    half = shift_right(jnp.where(pairs < 0, n >> 2, n << 2 * jnp.maximum(pairs, 0)) >> 1, 1)
    x = jnp.full_like(n, 2**28)
    for _ in range(5):
        cube = shift_left(multiply(multiply(x, x), x), 6)
        x = shift_left(multiply(3 * 2**27, x) - multiply(half, cube), 3)
    x, exponent = multiply(x, _constant(math.sqrt(0.5))), pairs - 11
    x, exponent = x << jnp.maximum(exponent, 0), jnp.minimum(exponent, 0)
    return jnp.where(n > 1, x, 2**31 - 1), jnp.where(n > 1, exponent, 0)


def logarithm(z: Array, whole: int) -> Array:
    """Of a number of at least 1, with five integer bits: an exponent and a rational function."""
    root, quarter = _constant(math.sqrt(0.5)), 2**23
    first, second = lax.clz(z), lax.clz(multiply(z, root)) - 1
    r = jnp.minimum(shift_left(multiply(shift_left(z, first - 1), root), 1), shift_left(z, second))
    power = jnp.maximum(((whole - first) << 25) + quarter, ((whole - second) << 25) - quarter)
    center, k = _constant(0.5**0.25), 2**0.25
    p, q = (r >> 1) + (center >> 1) + ((r | center) & 1), 2 * (r - center)
    q2 = multiply(q, q)
    above = multiply(q, r) + multiply(multiply(q, q2), _constant(11 / 240 * k))
    below = multiply(p, _constant(2 / k - k) + q + multiply(_constant(k / 20), q2))
    ratio = multiply(
        shift_right(above, 6), one_over_one_plus(below + multiply(_constant(k / 4), q))
    )
    return shift_left(multiply(power, _constant(math.log(2))) + ratio, 1)
