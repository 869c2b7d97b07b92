"""Exact sums and products of integers, without 64-bit types."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

EXACT_BITS = 24
"""float32 holds every integer up to 2**24."""
_LIMB, _FRACTION_LIMBS = 12, 7


class Sum(NamedTuple):
    """Integers of up to 48 bits: their low 32, and an estimate from which the rest follow."""

    low: Array
    estimate: Array

    @classmethod
    def of(cls, x: Array) -> "Sum":
        return cls(x, x.astype(jnp.float32))

    def plus(self, other: "Sum | None") -> "Sum":
        return self if other is None else Sum(self.low + other.low, self.estimate + other.estimate)


def exact_sum(
    product: Callable[[Array, Array], Array],
    x: Array,
    w: Array,
    terms: int,
    bits: int,
    largest: int = 255,
) -> Sum:
    """A bilinear `product` of integers: `x` up to 2**bits and `w` up to `largest` in magnitude.

    XLA's float products are many times as fast as its integer ones. So `x` is split into digits
    that are small enough for every sum of so many terms to be exact in float32.
    """
    width = EXACT_BITS - (largest * terms - 1).bit_length()
    if width < 1:
        return Sum(
            product(x, w.astype(x.dtype)), product(x.astype(jnp.float32), w.astype(jnp.float32))
        )
    total = None
    for shift in range(0, bits, width):
        digit = x >> shift if shift + width >= bits else (x >> shift) & (2**width - 1)
        part = product(digit.astype(jnp.float32), w.astype(jnp.float32))
        total = Sum(jnp.rint(part).astype(jnp.int32) << shift, part * 2.0**shift).plus(total)
    assert total
    return total


def rounded_product(x: Sum, multiplier: np.ndarray, *, as_double: bool) -> Array:
    """`x * multiplier` to the nearest integer, by long multiplication. It saturates.

    With `as_double`, it is C's `round` of the product in float64. Otherwise ties go up.
    """
    mask = 2**_LIMB - 1
    high = jnp.rint((x.estimate - x.low) / 2.0**32).astype(jnp.int32)
    sign = jnp.where(jnp.where(high == 0, x.low, high) < 0, -1, 1)
    signed = [x.low & mask, (x.low >> _LIMB) & mask, (x.low >> 2 * _LIMB) + (high << 8), 0]
    limbs = _carried([sign * limb for limb in signed])
    places = range(_FRACTION_LIMBS + 1)
    digits = [
        np.floor(np.ldexp(multiplier, _LIMB * (_FRACTION_LIMBS - i))) % 2**_LIMB for i in places
    ]
    columns: list[Any] = [0] * (len(limbs) + len(digits))
    for i, limb in enumerate(limbs):
        for j, digit in enumerate(digits):
            columns[i + j] += limb * digit.astype(np.int32)
    columns[_FRACTION_LIMBS - 1] += 2 ** (_LIMB - 1)
    if as_double:  # LiteRT multiplies in float64, which rounds a near tie to the tie.
        size = abs(x.estimate) * np.asarray(multiplier * (1 - 2.0**-20), np.float32)
        column, bit = jnp.divmod(jnp.frexp(size)[1] - 54 + _LIMB * _FRACTION_LIMBS, _LIMB)
        columns = [value + jnp.where(column == i, 1 << bit, 0) for i, value in enumerate(columns)]
    else:
        columns[0] -= (sign < 0).astype(jnp.int32)
    low, middle, top, *beyond = _carried(columns)[_FRACTION_LIMBS:]
    whole = low + (middle << _LIMB) + (top << 2 * _LIMB)
    return sign * jnp.where(sum(beyond) + (top >> 7) > 0, 2**31 - 1, whole)


def _carried(columns: list[Any]) -> list[Array]:
    limbs, carry = [], 0
    for column in columns:
        limbs.append((column + carry) & (2**_LIMB - 1))
        carry = (column + carry) >> _LIMB
    return limbs
