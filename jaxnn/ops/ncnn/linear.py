"""Matrix products and embedding."""

import math
import re
from collections.abc import Iterator, Sequence
from enum import IntEnum

import jax.numpy as jnp
from jax import Array

from jaxnn import layers
from jaxnn.core import Weights, WeightSpec
from jaxnn.errors import Error, require
from jaxnn.layers.arithmetic import biased
from jaxnn.layers.integer import int8
from jaxnn.layers.linear import einsum, matmul, row_product
from jaxnn.layers.shapes import Shape, check_broadcasts_to, check_product
from jaxnn.ops.ncnn import mat
from jaxnn.ops.ncnn.activation import Projection
from jaxnn.ops.ncnn.declaration import Ints, Layer, exactly, param, remaining_size
from jaxnn.ops.ncnn.int8 import BlockQuantizable, Calibrated, Quantizable, scale_of


def matrix(name: str, inputs: int, outputs: int) -> WeightSpec:
    """A kernel that is stored as `(out, in)` and used as `(in, out)`."""
    return WeightSpec(name, (outputs, inputs), (1, 0), tagged=True, fan_in=inputs)


class InnerProduct(Projection, Calibrated, index=15):
    """A dense layer on the flattened input, or on each row of a matrix."""

    num_output: int = param(0, least=1)
    bias_term: bool = param(1)
    weight_data_size: int = param(2)
    int8_scale_term: int = param(8, int8=2)

    @property
    def num_input(self) -> int:
        return remaining_size(self.weight_data_size, self.num_output)

    def weights(self) -> Iterator[WeightSpec]:
        yield (kernel := self.with_scales(matrix("weight", self.num_input, self.num_output)))
        if self.bias_term:
            yield WeightSpec("bias", (self.num_output,))
        yield from self.stored_scales(kernel, self.num_output)

    def conform(self, x: Shape) -> Sequence[Shape]:
        if x[1:] == (self.num_input,):
            return [x]
        if math.prod(x) != self.num_input:
            raise Error(f"expects shape ({self.num_input},), or as many elements in another shape")
        return [(self.num_input,)]

    def __call__(self, weights: Weights, x: Array) -> Array:
        if self.int8_mode:
            y = self.int8_product(weights, self.quantize_input(weights, x), row_product)
        else:
            y = layers.dense(x, weights["weight"])
        return self.activate(layers.scale(y, None, weights.get("bias")))


class Embed(Quantizable, index=12):
    """Looks up a stored row for each index in a vector."""

    casts_inputs = False

    num_output: int = param(0)
    input_dim: int = param(1, least=1)
    bias_term: bool = param(2)
    weight_data_size: int = param(3)
    int8_scale_term: int = param(18, int8=2)

    def weights(self) -> Iterator[WeightSpec]:
        rows = remaining_size(self.weight_data_size, self.num_output)
        table = self.with_scales(
            WeightSpec("weight", (rows, self.num_output), tagged=True, std=1.0)
        )
        yield table
        if self.bias_term:
            yield WeightSpec("bias", (self.num_output,))
        if self.int8_mode:
            yield scale_of(table, (1,))

    def conform(self, ids: Shape) -> Sequence[Shape]:
        return [mat.viewed(ids, "w")]

    def __call__(self, weights: Weights, ids: Array) -> Array:
        table, scale = self.kernel(weights) if self.int8_mode else (weights["weight"], None)
        rows = layers.embed(ids, table[: self.input_dim])
        size = None if scale is None else int8.step_size(scale)
        return layers.scale(rows, size, weights.get("bias"))


class Broadcast(IntEnum):
    NONE = -1
    SCALAR = 0
    M = 1
    M_BY_1 = 2
    M_BY_N = 3
    N = 4


class Gemm(BlockQuantizable, index=74):
    """`alpha * (A @ B + beta * C)`. Each is stored (as `A`, `weight`, `bias`) or is an input."""

    alpha: float = param(0, 1.0)
    beta: float = param(1, 1.0)
    transA: bool = param(2)
    transB: bool = param(3)
    constantA: bool = param(4)
    constantB: bool = param(5)
    constantC: bool = param(6)
    constantM: int = param(7)
    constantN: int = param(8)
    constantK: int = param(9)
    constant_broadcast_type_C: Broadcast = param(10)
    output_N1M: bool = param(11)
    output_transpose: bool = param(14)
    quantize_term: int = param(18, int8=2)

    def check(self) -> None:
        super().check()
        if self.blocks and (self.constantA or not self.constantB or not self.transB):
            raise Error(
                "is quantised in blocks, which needs a stored, transposed B and no stored A"
            )

    def arity(self) -> range:
        factors = 2 - self.constantA - self.constantB
        return range(factors, factors + 2 - self.constantC)

    def weights(self) -> Iterator[WeightSpec]:
        m, n, k = self.constantM, self.constantN, self.constantK
        kernels = []
        for name, stored, shape, transposed in [
            ("A", self.constantA, (m, k), self.transA),
            ("weight", self.constantB, (k, n), self.transB),
        ]:
            if stored:
                stored_shape, axes = (shape[::-1], (1, 0)) if transposed else (shape, (0, 1))
                spec = WeightSpec(name, stored_shape, axes, tagged=True, fan_in=k)
                kernels.append(self.with_scales(spec))
        yield from kernels
        if self.constantC and self.constant_broadcast_type_C is not Broadcast.NONE:
            shapes = [(1,), (m, 1), (m, 1), (m, n), (n,)]
            yield WeightSpec("bias", shapes[self.constant_broadcast_type_C], tagged=True)
        if self.blocks:
            yield from self.block_scales(*kernels)
        elif self.int8_mode:
            yield from (scale_of(each, (m, 1) if each.name == "A" else (1,)) for each in kernels)

    def product(self, weights: Weights, a: Array | None, b: Array | None) -> Array:
        """A factor that is None is the stored one."""
        if self.blocks and a is not None:
            return self.block_product(weights, "weight", a)
        if self.int8_mode:
            return int8.matmul(
                self.kernel(weights, "A") if a is None else int8.dynamic(a),
                self.kernel(weights) if b is None else int8.dynamic(b, (0, 1)),
            )
        return matmul(weights["A"] if a is None else a, weights["weight"] if b is None else b)

    def __call__(self, weights: Weights, *inputs: Array) -> Array:
        pending = list(inputs)

        def factor(transposed: bool) -> Array:
            x = pending.pop(0)
            x = x.reshape(mat.viewed(x.shape, "cw" if x.ndim == 3 else "hw"))
            return x.T if transposed else x

        a = None if self.constantA else factor(self.transA)
        b = None if self.constantB else factor(self.transB)
        left = (self.constantM, self.constantK) if a is None else a.shape
        right = (self.constantK, self.constantN) if b is None else b.shape
        check_product(left, right)
        y = self.product(weights, a, b)
        if (c := pending[0] if pending else weights.get("bias")) is not None:
            if c.shape == y.shape[:1] != y.shape[1:] and pending:
                c = c[:, None]
            c = c.ravel()[0] if c.ndim > 2 else c  # ncnn's reading of a 3-D C.
            check_broadcasts_to(c.shape, y.shape)
            y = biased(y, self.beta * c)
        y = self.alpha * (y.T if self.output_transpose else y)
        return y[:, None] if self.output_N1M else y


class MatMul(Layer, index=87):
    """NumPy's `matmul`."""

    transB: bool = param(0)

    def __call__(self, weights: Weights, a: Array, b: Array) -> Array:
        b = b.mT if self.transB and b.ndim > 1 else b
        check_product(a.shape, b.shape)
        return jnp.atleast_1d(matmul(a, b))


class Einsum(Layer, index=92):
    """NumPy's `einsum`, with the equation as character codes."""

    equation_codes: Ints = param(0, ())

    @property
    def equation(self) -> str:
        return "".join(chr(code) if 0 <= code < 128 else "?" for code in self.equation_codes)

    def check(self) -> None:
        if not re.fullmatch(r"ii|([a-z]{1,4},)*[a-z]{1,4}->[a-z]{1,4}", self.equation):
            raise Error(f"has a malformed equation: {self.equation!r}")
        inputs, _, output = self.equation.partition("->")
        require(len({*output} & {*inputs}) == len(output), "has an output axis that no input has")

    def conform(self, *shapes: Shape) -> Sequence[Shape]:
        sizes: dict[str, int] = {}
        for term, shape in zip(self.equation.partition("->")[0].split(","), shapes):
            fits = all(sizes.setdefault(axis, n) == n for axis, n in zip(term, shape))
            require(fits and len(term) == len(shape), f"needs shapes that fit {self.equation!r}")
        return shapes

    def arity(self) -> range:
        return exactly(self.equation.count(",") + 1)

    def __call__(self, weights: Weights, *xs: Array) -> Array:
        return jnp.atleast_1d(einsum(self.equation, *xs))
