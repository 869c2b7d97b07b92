"""Element-wise arithmetic."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array

from jaxnn.core import Shape, Weights
from jaxnn.errors import Error
from jaxnn.layers import arithmetic
from jaxnn.layers.arithmetic import widened
from jaxnn.ops.ncnn import mat
from jaxnn.ops.ncnn.activation import Pointwise
from jaxnn.ops.ncnn.declaration import MANY, Floats, exactly, param

NATURAL = -1.0
"""The base e."""

Unary = IntEnum(
    "Unary",
    "ABS NEG FLOOR CEIL SQUARE SQRT RSQRT EXP LOG SIN COS TAN ASIN ACOS ATAN RECIPROCAL TANH "
    "LOG10 ROUND TRUNC SIGN EXPM1 SINH ASINH COSH ACOSH ATANH LOG1P",
    start=0,
)
Binary = IntEnum(
    "Binary",
    "ADD SUB MUL DIV MAX MIN POW RSUB RDIV RPOW ATAN2 RATAN2 FMOD RFMOD LOGADDEXP FLOOR_DIVIDE "
    "RFLOOR_DIVIDE REMAINDER RREMAINDER",
    start=0,
)

_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "ADD": jnp.add,
    "SUB": jnp.subtract,
    "MUL": jnp.multiply,
    "DIV": arithmetic.divide,
    "MAX": jnp.maximum,
    "MIN": jnp.minimum,
    "POW": arithmetic.power,
    "ATAN2": arithmetic.atan2,
    "FMOD": arithmetic.fmod,
    "LOGADDEXP": jnp.logaddexp,
    "FLOOR_DIVIDE": lambda x, y: jnp.floor(arithmetic.divide(x, y)),
    "REMAINDER": arithmetic.remainder,
}


class UnaryOp(Pointwise, index=41):
    """One of the usual functions of a number."""

    op_type: Unary = param(0)

    def __call__(self, weights: Weights, x: Array) -> Array:
        name = "negative" if self.op_type is Unary.NEG else self.op_type.name.lower()
        return (getattr(arithmetic, name, None) or getattr(jnp, name))(x)


class BinaryOp(Pointwise, index=40):
    """Combines two blobs, or one with the number `b`. A leading R swaps the operands."""

    op_type: Binary = param(0)
    with_scalar: bool = param(1)
    b: float = param(2)

    def arity(self) -> range:
        return exactly(1 if self.with_scalar else 2)

    def conform(self, *shapes: Shape) -> Sequence[Shape]:
        # ncnn aligns the outer axes, where NumPy aligns the inner ones.
        full = max(shapes, key=len)
        aligned = []
        for shape in shapes:
            ones = (1,) * (len(full) - len(shape))
            along_last = len(shape) == 1 and shape[0] != full[0]
            aligned.append(ones + shape if along_last else shape + ones)
        if any(len({*sizes} - {1}) > 1 for sizes in zip(*aligned)):
            raise Error("needs shapes that broadcast together, with their first axes aligned")
        return aligned

    @widened
    def __call__(self, weights: Weights, x: Array, y: Array | None = None) -> Array:
        if y is None:
            y = jnp.asarray(self.b, x.dtype)
        name = self.op_type.name
        return _BINARY[name](x, y) if name in _BINARY else _BINARY[name.removeprefix("R")](y, x)


class Combination(IntEnum):
    PROD = 0
    SUM = 1
    MAX = 2


class Eltwise(Pointwise, index=10):
    """The product, the weighted sum or the maximum of blobs of one shape."""

    op_type: Combination = param(0)
    coeffs: Floats = param(1, ())

    def check(self) -> None:
        if self.op_type is Combination.SUM and len(self.coeffs) == 1:
            raise Error("has one coefficient, but needs one for each input")

    def arity(self) -> range:
        weighted = self.op_type is Combination.SUM and self.coeffs
        return range(2, (len(self.coeffs) if weighted else MANY) + 1)

    def conform(self, *shapes: Shape) -> Sequence[Shape]:
        if any(mat.sizes(shape) != mat.sizes(shapes[0]) for shape in shapes):
            raise Error("needs inputs of one shape")
        return [shapes[0]] * len(shapes)

    def __call__(self, weights: Weights, *xs: Array) -> Array:
        if self.op_type is Combination.SUM and self.coeffs:
            xs = tuple(x * coeff for x, coeff in zip(xs, self.coeffs))
        return reduce((jnp.multiply, jnp.add, jnp.maximum)[self.op_type], xs)


class AbsVal(Pointwise, index=0):
    """The absolute value."""

    def __call__(self, weights: Weights, x: Array) -> Array:
        return jnp.abs(x)


class Erf(Pointwise, index=100):
    """The error function."""

    def __call__(self, weights: Weights, x: Array) -> Array:
        return jax.lax.erf(x)


class Dropout(Pointwise, index=9):
    """Multiplies by a constant. Nothing is dropped, in training either."""

    scale: float = param(0, 1.0)

    def __call__(self, weights: Weights, x: Array) -> Array:
        return x * self.scale


class _OfAffine(Pointwise):
    scale: float = param(1, 1.0)
    shift: float = param(2)

    def argument(self, x: Array) -> Array:
        return x * self.scale + self.shift


class Exp(_OfAffine, index=13):
    """`base ** (x * scale + shift)`. A base of -1 is e."""

    base: float = param(0, NATURAL)

    def __call__(self, weights: Weights, x: Array) -> Array:
        x = self.argument(x)
        return jnp.exp(x) if self.base == NATURAL else jnp.pow(self.base, x)


class Log(_OfAffine, index=17):
    """The logarithm of `x * scale + shift`. A base of -1 is e."""

    base: float = param(0, NATURAL)

    def __call__(self, weights: Weights, x: Array) -> Array:
        y = arithmetic.log(self.argument(x))
        return y if self.base == NATURAL else y / jnp.log(self.base)


class Power(_OfAffine, index=22):
    """`(x * scale + shift) ** power`."""

    power: float = param(0, 1.0)

    def __call__(self, weights: Weights, x: Array) -> Array:
        return arithmetic.power(self.argument(x), jnp.asarray(self.power, x.dtype))
