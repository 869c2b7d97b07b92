"""Element-wise arithmetic, comparisons, and conversions of type."""

from collections.abc import Callable
from functools import reduce
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn.core import Weights
from jaxnn.errors import require
from jaxnn.layers import arithmetic
from jaxnn.layers.integer import fixed_point as fixed
from jaxnn.layers.integer.rounding import round_half_away, rounded
from jaxnn.ops.tflite import tables
from jaxnn.ops.tflite.activation import Tabulated
from jaxnn.ops.tflite.declaration import Broadcasting, Fused, Movement, Operator
from jaxnn.ops.tflite.linear import multiplier
from jaxnn.ops.tflite.operands import Free, Index, Real


class Unary(Operator, abstract=True):
    function: ClassVar[Callable[..., Array]]

    def compute(self, x: Array) -> Array:
        return type(self).function(x)


class Binary(Broadcasting, abstract=True):
    function: ClassVar[Callable[..., Array]]

    def compute(self, x: Array, y: Array) -> Array:
        return type(self).function(x, y)


def declare(base: type[Operator], **functions: Callable[..., Array]) -> None:
    for name, function in functions.items():
        type(name, (base,), {"function": function, "__module__": __name__})


declare(Unary, CEIL=jnp.ceil, FLOOR=jnp.floor, ROUND=jnp.round, NEG=jnp.negative)
declare(Unary, SIN=jnp.sin, COS=jnp.cos, SQUARE=jnp.square, LOGICAL_NOT=jnp.logical_not)
declare(Binary, LOGICAL_AND=jnp.logical_and, LOGICAL_OR=jnp.logical_or, FLOOR_MOD=jnp.mod)
declare(Unary, SIGN=jnp.sign)
declare(Binary, ATAN2=jnp.arctan2)


class BITWISE_XOR(Broadcasting):
    def compute(self, x: Index, y: Index) -> Array:
        return jnp.bitwise_xor(x, y)


class RIGHT_SHIFT(Broadcasting):
    def compute(self, x: Index, y: Index) -> Array:
        return jnp.right_shift(x, jnp.clip(y, 0, self.ins[0].bits - 1).astype(x.dtype))


class BUCKETIZE(Operator):
    gives_data = False

    boundaries: tuple[float, ...] = ()

    def compute(self, x: Array) -> Array:
        return (x[..., None] >= np.array(self.boundaries, np.float32)).sum(-1, np.int32)


class FAKE_QUANT(Operator):
    min: float = 0.0
    max: float = 0.0
    num_bits: int = 0

    def check(self) -> None:
        super().check()
        require(-np.inf < self.min < self.max < np.inf and 0 < self.num_bits < 17, "needs a range")

    def compute(self, x: Real) -> Array:
        steps = np.float32(2**self.num_bits - 1)
        scale = (np.float32(self.max) - np.float32(self.min)) / steps
        zero = np.float32(round_half_away(np.clip(-np.float32(self.min) / scale, 0, steps)))
        return rounded((x + zero * scale) * (1 / scale), 0, steps) * scale - zero * scale


class ADD_N(Broadcasting):
    def compute(self, x: Array, *more: Array) -> Array:
        return reduce(jnp.add, more, x)


def _is_real(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _truncated_quotient(x: Array, y: Array) -> Array:
    dtype = jnp.result_type(x, y, jnp.int8)
    return lax.div(*jnp.broadcast_arrays(x.astype(dtype), y.astype(dtype)))


class POW(Broadcasting):
    def compute(self, x: Array, y: Array) -> Array:
        return arithmetic.power(x, y) if _is_real(x) else jnp.pow(x, y)


class FLOOR_DIV(Broadcasting):
    def compute(self, x: Array, y: Array) -> Array:
        return jnp.floor(arithmetic.divide(x, y)) if _is_real(x) else jnp.floor_divide(x, y)


class _Extreme(Binary, Movement, abstract=True):
    only_moves = False


declare(_Extreme, MAXIMUM=jnp.maximum, MINIMUM=jnp.minimum)


class _Comparison(Binary, abstract=True):
    gives_data = False

    def integers(self, *centered: Array) -> Array:
        return self.compute(*(fixed.rescale(x << 8, t.scale) for x, t in zip(centered, self.ins)))


declare(_Comparison, EQUAL=jnp.equal, LESS=jnp.less, LESS_EQUAL=jnp.less_equal)
declare(_Comparison, NOT_EQUAL=jnp.not_equal, GREATER=jnp.greater, GREATER_EQUAL=jnp.greater_equal)


class ABS(Operator):
    def compute(self, x: Array) -> Array:
        return jnp.abs(x)

    def integers(self, x: Array) -> Array:
        return fixed.rescale(abs(x), float(self.ins[0].scale) / float(self.out.scale))


class EXP(Tabulated):
    def compute(self, x: Real) -> Array:
        return jnp.exp(x)

    def on_host(self, x: np.ndarray) -> np.ndarray:
        return tables.single(np.exp, x)


class LOG(Tabulated):
    def compute(self, x: Real) -> Array:
        return arithmetic.log(x)

    def on_host(self, x: np.ndarray) -> np.ndarray:
        return np.where(x > 0, tables.single(np.log, x), self.out.real(self.out.limits()[0]))


class SQRT(Tabulated):
    def compute(self, x: Real) -> Array:
        return arithmetic.sqrt(x)

    def table(self) -> np.ndarray:
        return np.trunc(
            np.sqrt(self.ins[0].real(tables.every_step(self.ins[0])).clip(0)) / self.out.scale
        )


class RSQRT(Tabulated):
    looks_up = False  # LiteRT's 8-bit kernel uses Newton's method.

    def compute(self, x: Real) -> Array:
        return arithmetic.rsqrt(x)

    def on_host(self, x: np.ndarray) -> np.ndarray:
        return np.where(x > 0, 1 / np.sqrt(x), self.out.real(self.out.limits()[1]))

    def integers(self, x: Array) -> Array:
        if self.out.bits == 16:
            return super().integers(x)
        fraction, exponent = fixed.inverse_root(x)
        gain, shift = fixed.split(1 / float(np.sqrt(self.ins[0].scale) * self.out.scale))
        y = fixed.scale(fixed.scale(jnp.int32(1), fraction, exponent + 20), gain, shift - 20)
        return jnp.where(x > 0, y, self.out.limits()[1])


def _on_one_scale(op: Operator, centered: tuple[Array, ...], places: int) -> tuple[Any, ...]:
    """Two inputs with more bits and a common scale, and then that scale."""
    common = 2 * float(max(t.scale for t in op.ins))
    scaled = (fixed.rescale(x << places, float(t.scale) / common) for x, t in zip(centered, op.ins))
    return *scaled, common / 2**places


class ADD(Broadcasting, Fused):
    pot_scale_int16: bool = False

    def compute(self, x: Array, y: Array) -> Array:
        return jnp.add(x, y)

    def integers(self, *centered: Array) -> Array:
        exponents = np.log2([t.scale for t in (*self.ins, self.out)])
        whole = np.rint(exponents).astype(int)
        if self.out.bits == 16 and self.pot_scale_int16 and abs(exponents - whole).max() < 1e-3:
            return self.compute(*map(fixed.shift_right, centered, whole[2] - whole[:2]))
        x, y, scale = _on_one_scale(self, centered, 15 if self.out.bits == 16 else 20)
        return fixed.rescale(self.compute(x, y), scale / float(self.out.scale))


class SUB(ADD):
    def compute(self, x: Array, y: Array) -> Array:
        return jnp.subtract(x, y)


class SQUARED_DIFFERENCE(Broadcasting):
    def compute(self, x: Array, y: Array) -> Array:
        return jnp.square(x - y)

    def integers(self, *centered: Array) -> Array:
        x, y, scale = _on_one_scale(self, centered, 7 if self.out.bits == 8 else 0)
        return fixed.rescale(self.compute(x, y), scale * scale / float(self.out.scale))


class MUL(Broadcasting, Fused):
    neutral = 1.0

    def compute(self, x: Array, y: Array) -> Array:
        return jnp.multiply(x, y)

    def integers(self, x: Array, y: Array) -> Array:
        return fixed.rescale(x * y, multiplier(self.ins[0], self.ins[1], self.out))


class DIV(Broadcasting, Fused):
    neutral = 1.0

    def compute(self, x: Array, y: Array) -> Array:
        return arithmetic.divide(x, y) if _is_real(x) else _truncated_quotient(x, y)

    def integers(self, x: Array, y: Array) -> Array:
        x = jnp.where(y < 0, -x, x)
        inverse, places = fixed.reciprocal(jnp.maximum(abs(y), 1), 31)
        room = lax.clz(jnp.where(x < 0, ~x, x)) - 1
        above, below, unit = (float(tensor.scale) for tensor in (*self.ins, self.out))
        gain, shift = fixed.split(above / (below * unit))
        exponent = shift - places - room
        return jnp.where(
            exponent < -31, 0, fixed.scale(fixed.multiply(x << room, inverse), gain, exponent)
        )


class QUANTIZE(Operator):
    only_moves = True
    gives_data = False

    def check(self) -> None:
        super().check()
        require(self.ins[0].is_real and self.out.quantized, "needs real numbers, and a scale")
        require(
            not self.ins[0].quantized or len(self.ins[0].scales + self.out.scales) == 2,
            "needs one scale",
        )

    def compute(self, x: Free) -> Array:
        return x

    def integers(self, x: Array) -> Array:
        if not self.ins[0].quantized:
            return self.out.centered(self.out.fake_quantize(x))
        return fixed.rescale(x, float(self.ins[0].scale) / float(self.out.scale))


class DEQUANTIZE(Operator):
    only_moves = True

    def compute(self, x: Array) -> Array:
        return x

    def __call__(self, weights: Weights, *inputs: Any) -> Any:
        return inputs or super().__call__(weights)


class CAST(Operator):
    gives_data = False

    def compute(self, x: Free) -> Array:
        if self.out.is_real:
            return x if _is_real(x) else jnp.asarray(x.real, jnp.float32)
        return jnp.asarray(x).astype(jax.dtypes.canonicalize_dtype(self.out.dtype))

    def integers(self, x: Array) -> Array:
        """It converts the integers themselves, not what they stand for."""
        raw = x + self.ins[0].zero_point if self.ins[0].quantized else x
        y = raw.astype(jax.dtypes.canonicalize_dtype(self.out.dtype))
        return y.astype(jnp.int32) - self.out.zero_point if self.out.quantized else y


class BITCAST(Operator):
    gives_data = False

    def check(self) -> None:
        super().check()
        is_held = all(
            not t.quantized and 8 <= t.bits <= 32 and t.dtype != "bool"
            for t in (self.ins[0], self.out)
        )
        require(is_held, "needs plain numbers of 8 to 32 bits")

    def compute(self, x: Free) -> Array:
        parts = self.out.bits // self.ins[0].bits
        require(parts < 2 or x.shape[-1:] == (parts,), f"needs a last axis of {parts}")
        return lax.bitcast_convert_type(x.astype(self.ins[0].dtype), self.out.dtype).astype(
            self.out.held_as
        )
