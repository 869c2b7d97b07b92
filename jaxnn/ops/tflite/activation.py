"""Activation functions, softmax and normalisation."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn import layers
from jaxnn.errors import require
from jaxnn.layers import cpu
from jaxnn.layers.arithmetic import sqrt
from jaxnn.layers.integer import fixed_point as fixed
from jaxnn.layers.linear import matmul
from jaxnn.ops.tflite import tables
from jaxnn.ops.tflite.declaration import BOUNDS, Activation, Broadcasting, Operator
from jaxnn.ops.tflite.operands import Real


class Tabulated(Operator, abstract=True):
    """A function that LiteRT tabulates for integers."""

    looks_up = True

    def check(self) -> None:
        super().check()
        require(not self.is_integer or self.ins[0].bits == self.out.bits, "mixes types of integers")

    def on_host(self, x: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def table(self) -> np.ndarray:
        return tables.of_function(self.on_host, self.ins[0], self.out)

    def integers(self, x: Array) -> Array:
        return tables.look_up(self.table(), x, self.ins[0])


class LOGISTIC(Tabulated):
    def compute(self, x: Real) -> Array:
        return jax.nn.sigmoid(x)

    def on_host(self, x: np.ndarray) -> np.ndarray:
        return 1 / (1 + tables.single(np.exp, -x))

    def table(self) -> np.ndarray:
        return super().table() if self.out.bits == 8 else tables.sigmoid16(self.ins[0], tanh=False)


class TANH(Tabulated):
    def compute(self, x: Real) -> Array:
        return jnp.tanh(x)

    def on_host(self, x: np.ndarray) -> np.ndarray:
        return tables.single(np.tanh, x)

    def table(self) -> np.ndarray:
        return super().table() if self.out.bits == 8 else tables.sigmoid16(self.ins[0], tanh=True)


class ELU(Tabulated):
    def compute(self, x: Real) -> Array:
        return jax.nn.elu(x)

    def on_host(self, x: np.ndarray) -> np.ndarray:
        return np.where(x < 0, tables.single(np.expm1, x), x)


class GELU(Tabulated):
    approximate: bool = False

    def compute(self, x: Real) -> Array:
        return jax.nn.gelu(x, self.approximate)

    def on_host(self, x: np.ndarray) -> np.ndarray:
        if self.approximate:
            return (
                0.5
                * x
                * (1 + tables.single(np.tanh, math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
            )
        return 0.5 * x * np.vectorize(math.erfc, [np.float32])(x * -math.sqrt(0.5))


class RELU(Operator):
    activation: ClassVar[Activation] = Activation.RELU

    @property
    def bounds(self) -> tuple[float, float]:
        return BOUNDS[self.activation]

    def compute(self, x: Real) -> Array:
        return x

    def integers(self, x: Array) -> Array:
        return fixed.rescale(x, float(self.ins[0].scale) / float(self.out.scale))


class RELU6(RELU):
    activation = Activation.RELU6


class RELU_N1_TO_1(RELU):
    activation = Activation.RELU_N1_TO_1


class RELU_0_TO_1(RELU):
    @property
    def bounds(self) -> tuple[float, float]:
        return 0, 1


class LEAKY_RELU(Operator):
    alpha: float = 0.0

    def compute(self, x: Real) -> Array:
        return layers.relu(x, self.alpha)

    def integers(self, x: Array) -> Array:
        scale, unit = float(self.ins[0].scale), float(self.out.scale)
        below = fixed.rescale(x, scale * abs(self.alpha) / unit) * (-1 if self.alpha < 0 else 1)
        return jnp.where(x < 0, below, fixed.rescale(x, scale / unit))


class PRELU(Broadcasting):
    trained: ClassVar = {1: "slope"}

    def compute(self, x: Real, slope: Real) -> Array:
        return layers.relu(x, slope)

    def integers(self, x: Array, slope: Array) -> Array:
        scale, of_slope, unit = (float(tensor.scale) for tensor in (*self.ins, self.out))
        below = fixed.rescale(x * slope, scale * of_slope / unit)
        return jnp.where(x < 0, below, fixed.rescale(x, scale / unit))


class HARD_SWISH(Operator):
    def compute(self, x: Real) -> Array:
        return layers.hard_swish(x)

    def integers(self, x: Array) -> Array:
        def short(multiplier: Any) -> tuple[int, int]:
            fraction, exponent = fixed.split(multiplier)
            return min((int(fraction) + 2**15) >> 16, 2**15 - 1), int(exponent)

        # In 16 bits: the input at the output's scale, times a ramp from 0 to 1.
        x, fine = x << 7, self.ins[0].scale / 128
        (gain, shift), (slope, lift) = (
            short(fine / self.out.scale),
            short(fine / np.float32(3 / 2**15)),
        )
        ramp = fixed.multiply(fixed.shift_left(x, max(lift - 1, 0), 16), slope, 16)
        ramp = fixed.shift_left(ramp, 1, 16) if lift > 0 else fixed.shift_right(ramp, -lift)
        product = lax.div(((ramp + 2**15) >> 1) * fixed.multiply(x, gain, 16), jnp.int32(2**15))
        return fixed.shift_right(product, max(-shift, 0))


def _exponentials(x: Array, scale: float) -> tuple[Array, Array, Array]:
    """For 8-bit logits: their distances below the largest, and the exponentials and their sum.

    The three have 5, 0 and 12 integer bits. A distance too large for that counts as the largest.
    """
    fraction, exponent = fixed.split(min(scale * 2**26, 2**31 - 1))
    depth, reach = jnp.arange(256, dtype=jnp.int32), (31 << 26) >> int(exponent)
    distances = fixed.scale(-jnp.minimum(depth, reach), fraction, exponent)
    values = jnp.where(depth <= reach, fixed.exp_of_negative(distances, 5), 0)
    # Fused with the look-up, a table would be computed again for each element.
    distances, values, index = cpu.stored((distances, values, x.max(-1, keepdims=True) - x))
    total = fixed.shift_right(values, 12)[index].sum(-1, keepdims=True, dtype=jnp.int32)
    return distances[index], values[index], total


class _AlongRows(Operator, abstract=True):
    def check_shapes(self, x: Array) -> None:
        require(x.ndim and x.size, "needs an input with an axis")


class SOFTMAX(_AlongRows):
    beta: float = 0.0

    def compute(self, x: Real) -> Array:
        return jax.nn.softmax(x * self.beta)

    def integers(self, x: Array) -> Array:
        if self.ins[0].bits == 16:
            return self._of_int16(x)
        _, values, total = _exponentials(x, float(self.ins[0].scale) * self.beta)
        inverse, places = cpu.stored(fixed.reciprocal(total, 12))
        places += 31 - self.out.bits
        y = jnp.where(places > 31, 0, fixed.shift_right(fixed.multiply(inverse, values), places))
        return y + self.out.limits()[0]

    def _of_int16(self, x: Array) -> Array:
        def table(function: tables.Function, low: float, high: float) -> Array:
            entries = tables.interpolated(function, np.float64(low), np.float64(high), 2**16 / 2)
            return jnp.asarray(entries, jnp.int32)

        gain = float(self.ins[0].scale) * self.beta / (10 / 65535)
        distances = fixed.rescale(x - x.max(-1, keepdims=True), gain)
        values = table(np.exp, -10, 0)[jnp.clip(distances + 65535, 0, 65535)]
        total = values.sum(-1, keepdims=True, dtype=jnp.int32)
        zeros = lax.clz(total)
        leading = ((total << (zeros - 1) >> 13) + 1) >> 1
        inverse = table(lambda x: 1 / (1 + x), 0, 1)[jnp.clip(leading - 2**16, 0, 65535)]
        return ((values * inverse >> (30 - zeros)) + 1) >> 1


class LOG_SOFTMAX(_AlongRows):
    def compute(self, x: Real) -> Array:
        return jax.nn.log_softmax(x)

    def integers(self, x: Array) -> Array:
        distances, _, total = _exponentials(x, float(self.ins[0].scale))
        logarithm = fixed.logarithm(total, 12)
        y = fixed.shift_right(jnp.maximum(distances, logarithm - 2**30) - logarithm, 22)
        return y + self.out.limits()[1]


class L2_NORMALIZATION(_AlongRows):
    def compute(self, x: Real) -> Array:
        return x / jnp.maximum(sqrt(jnp.square(x).sum(-1, keepdims=True)), 1e-6)

    def integers(self, x: Array) -> Array:
        fraction, exponent = fixed.inverse_root(
            jnp.square(x).sum(-1, keepdims=True, dtype=jnp.int32)
        )
        if self.out.dtype == "uint8":
            return fixed.scale(128 * x, fraction, exponent)
        return fixed.scale(x, fraction, exponent + 7)


class LOCAL_RESPONSE_NORMALIZATION(_AlongRows):
    """Its window is that of LiteRT's default kernel and of TensorFlow.

    The reference kernel leaves out the window's last channel.
    """

    radius: int = 0
    bias: float = 0.0
    alpha: float = 0.0
    beta: float = 0.0

    def compute(self, x: Real) -> Array:
        channels = np.arange(x.shape[-1])
        window = np.float32(abs(channels[:, None] - channels) <= self.radius)
        return x * (self.bias + self.alpha * matmul(jnp.square(x), window)) ** -self.beta
