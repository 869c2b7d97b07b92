"""Matrix products, and what all operators with a kernel share."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn.core import Source, Tensor
from jaxnn.errors import Error, require
from jaxnn.layers.arithmetic import biased
from jaxnn.layers.integer import fixed_point as fixed
from jaxnn.layers.integer.rounding import divided, nearest, straight_through
from jaxnn.layers.integer.sums import Sum, exact_sum, rounded_product
from jaxnn.layers.linear import matmul
from jaxnn.layers.shapes import check_broadcasts_to, check_product
from jaxnn.ops.tflite.declaration import Fused, Operator
from jaxnn.ops.tflite.operands import Real


def integer_product(
    product: Callable[..., Array], x: Array, w: Array, of: Sequence[Tensor], terms: int
) -> Sum:
    if of[1].bits > 8:
        return Sum(product(x, w), product(x.astype(jnp.float32), w.astype(jnp.float32)))
    return exact_sum(product, x, w, terms, of[0].bits)


def multiplier(x: Tensor, w: Tensor, y: Tensor) -> np.ndarray:
    return float(x.scale) * np.asarray(w.scale, np.float64) / float(y.scale)


def rounded_to_bytes(x: Array, axes: Sequence[int], *, symmetric: bool) -> Array:
    """What a dynamic-range kernel makes of its input: each sample in 8 bits, over its own range."""

    def exact(x: Array) -> Array:
        # Each step is that of LiteRT's vector code, as its last bit decides elements near a tie.
        low, high = (
            jnp.minimum(x.min(tuple(axes), keepdims=True), 0),
            jnp.maximum(x.max(tuple(axes), keepdims=True), 0),
        )
        high = jnp.where(high > low, high, 1)
        if symmetric:
            reach = jnp.maximum(high, -low)
            return lax.round(x * (127 / reach)) * (reach / 127)
        # The maximum changes nothing, but keeps XLA from merging the two divisions.
        scale = jnp.maximum(divided(high - low, 255), np.finfo(np.float32).tiny)
        zero = lax.round(127 - 255 * (high / (high - low)))
        return jnp.clip(lax.round(x * (1 / scale)), -128 - zero, 127 - zero) * scale

    return straight_through(exact, lambda x: x, x)


def hybrid_matmul(op: Any, index: int, x: Array, w: Array) -> Array:
    """The product with an operand. If that is stored in integers, each row of `x` is rounded."""
    if (tensor := op.ins[index]).quantized and not tensor.dequantized and not op.is_integer:
        x = rounded_to_bytes(x, [x.ndim - 1], symmetric=not op.asymmetric_quantize_inputs)
    return matmul(x, w)


class Filter(Fused, abstract=True):
    """A bilinear `product` of an input and a kernel, plus a bias."""

    trained: ClassVar = {1: "weight", 2: "bias"}
    roles: ClassVar[tuple[int, int, int]] = (0, 1, 2)
    """The positions of the input, the kernel and the bias among the operands."""

    def product(self, x: Array, kernel: Array, *operands: Any) -> Array:
        raise NotImplementedError

    def hybrid(self, x: Array) -> Array:
        """The input as it meets an int8 kernel in a dynamic-range model."""
        return x

    def rescaled(self, total: Sum, gain: np.ndarray, bias: Tensor | None) -> Array:
        wide = self.out.bits == 16 and (not bias or bias.bits == 64)
        return fixed.rescale_wide(total, gain) if wide else fixed.rescale(total.low, gain)

    def parts(self, operands: Sequence[Any]) -> list[Any]:
        return [operands[index] if index < len(operands) else None for index in self.roles]

    def check(self) -> None:
        super().check()
        x, kernel, bias = self.parts(self.ins)
        if not x or not kernel:
            raise Error("lacks its input or its kernel")
        if self.is_integer and not all(t.quantized for t in (x, kernel, bias or x, self.out)):
            raise Error("mixes quantised and other operands")
        require(
            all(
                t.is_real and t.source is not Source.STATE for t in (x, kernel, bias or x, self.out)
            ),
            "needs real numbers",
        )
        require(
            min(kernel.shape) > 0 and len(x.scales + self.out.scales) < 3,
            "has an empty kernel, or several scales for a blob",
        )
        require(not (kernel.block_size and self.is_integer), "takes blocks only with float inputs")
        if bias and self.is_integer:
            require(bias.bits > 16 and bias.data, "needs a stored bias of 32 or 64 bits")

    def check_shapes(self, *operands: Any) -> None:
        _, kernel, bias = self.parts(operands)
        if bias is not None:
            check_broadcasts_to(bias.shape, kernel.shape[-1:])

    def compute(self, *operands: Any) -> Array:
        (x, kernel, bias), (_, stored, _) = self.parts(operands), self.parts(self.ins)
        if stored.quantized and not stored.dequantized and not self.is_integer:
            x = self.hybrid(x)
        y = self.product(x, kernel, *operands)
        return biased(y, bias)

    def integers(
        self,
        *operands: Any,
        weight_integers: Array | None = None,
        bias_integers: Array | None = None,
    ) -> Array:
        """A prepared kernel is in int8, or in floats if it is known that no sum exceeds those."""
        (x, kernel, bias), tensors = self.parts(operands), self.parts(self.ins)
        bias = bias if bias_integers is None else Sum.of(bias_integers)

        def product(x: Array, kernel: Array) -> Array:
            return self.product(x, kernel, *operands)

        if weight_integers is None:
            total = integer_product(product, x, kernel, tensors, math.prod(kernel.shape[:-1]))
        elif weight_integers.dtype == jnp.int8:
            total = Sum.of(product((x + tensors[0].zero_point).astype(jnp.int8), weight_integers))
        else:
            whole = product(x.astype(jnp.float32), weight_integers)
            is_small = math.prod(kernel.shape[:-1]) << (tensors[0].bits + tensors[1].bits) <= 2**22
            total = Sum(nearest(whole) if is_small else jnp.rint(whole).astype(jnp.int32), whole)
        return self.rescaled(
            total.plus(bias), multiplier(tensors[0], tensors[1], self.out), tensors[2]
        )


class FULLY_CONNECTED(Filter):
    kernel_axes: ClassVar = {1: (1, 0)}

    keep_num_dims: bool = False
    asymmetric_quantize_inputs: bool = False
    weights_format: int = 0

    def check(self) -> None:
        super().check()
        if self.weights_format:
            raise Error("has shuffled weights, which jaxnn does not read")

    def check_shapes(self, x: Array, kernel: Array, *rest: Any) -> None:
        super().check_shapes(x, kernel, *rest)
        fits = x.shape[-1:] == kernel.shape[:1] if self.keep_num_dims else x.size % len(kernel) == 0
        require(fits, f"expects rows of {len(kernel)} elements")

    def hybrid(self, x: Array) -> Array:
        rows = x.reshape(-1, self.ins[1].shape[0])
        symmetric = not (self.asymmetric_quantize_inputs or self.ins[1].block_size)
        return rounded_to_bytes(rows, [1], symmetric=symmetric).reshape(x.shape)

    def product(self, x: Array, kernel: Array, *_: Any) -> Array:
        y = matmul(x.reshape(-1, len(kernel)), kernel)
        return y.reshape(*x.shape[:-1], -1) if self.keep_num_dims else y

    def rescaled(self, total: Sum, gain: np.ndarray, bias: Tensor | None) -> Array:
        return rounded_product(total, gain, as_double=True)


class BATCH_MATMUL(Operator):
    trained: ClassVar = {1: "weight"}

    adj_x: bool = False
    adj_y: bool = False
    asymmetric_quantize_inputs: bool = False

    @property
    def is_per_column(self) -> bool:
        """Whether it is on integers, with a scale for each column of the result."""
        y = self.operand(1)
        return bool(
            self.is_integer and y and y.scales[1:] and y.axis == len(y.shape) - 1 - self.adj_y
        )

    def check(self) -> None:
        if self.is_per_column:
            self.with_operand(1, scales=self.ins[1].scales[:1]).check()
        else:
            super().check()

    def check_shapes(self, x: Array, y: Array) -> None:
        require(min(x.ndim, y.ndim) > 1, "needs matrices")
        check_product(
            *((m.mT if adj else m).shape for m, adj in [(x, self.adj_x), (y, self.adj_y)])
        )

    def compute(self, x: Real, y: Real) -> Array:
        return hybrid_matmul(self, 1, x.mT if self.adj_x else x, y.mT if self.adj_y else y)

    def integers(self, x: Array, y: Array) -> Array:
        total = integer_product(self.compute, x, y, self.ins, x.shape[-1 - self.adj_x])
        gain = np.ravel(self.ins[0].scale * self.ins[1].scale).astype(float).squeeze() / float(
            self.out.scale
        )
        return (
            fixed.rescale_wide(total, gain)
            if self.out.bits == 16
            else fixed.rescale(total.low, gain)
        )
