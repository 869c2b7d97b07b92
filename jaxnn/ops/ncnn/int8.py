"""What the layer types with int8 arithmetic share: their scales, and the products that use them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, Self

from jax import Array

from jaxnn.core import KernelQuantization, Role, Shape, Weights, WeightSpec
from jaxnn.errors import Error
from jaxnn.layers.integer import int8
from jaxnn.layers.integer.int8 import Quantized
from jaxnn.layers.linear import matmul
from jaxnn.ops.ncnn.declaration import Layer

REQUANTIZING = 100
"""Added to a convolution's `int8_scale_term`, it makes the output int8 too."""

_FIRST_BLOCK_MODE = 400
_SEEDED_SCALE = 25.0
"""With random weights, the integer that one standard deviation becomes."""


def activation_scale(name: str, size: int = 1) -> WeightSpec:
    return WeightSpec(name, (size,), role=Role.ACTIVATION_SCALE, mean=_SEEDED_SCALE, std=0)


def scale_of(kernel: WeightSpec, shape: Shape, axes: tuple[int, ...] | None = None) -> WeightSpec:
    assert kernel.quantization
    mean = _SEEDED_SCALE * 2.0 ** (kernel.quantization.bits - 8) * (kernel.fan_in or 1) ** 0.5
    return WeightSpec(
        kernel.quantization.scale, shape, axes, role=Role.WEIGHT_SCALE, mean=mean, std=0
    )


def int8_padding(value: float) -> float:
    """An int8 blob is padded with the value cast to a byte, and not scaled."""
    return (math.trunc(value) + 128) % 256 - 128.0 if abs(value) < 2**31 else 0.0


class Quantizable(Layer):
    """A type with a parameter, declared with `int8=`, that switches to integer arithmetic."""

    symmetric: bool = True
    """ncnn's own rounding stops at -127, but it computes with a -128 that it finds in a file."""

    @classmethod
    def int8_param(cls) -> str | None:
        return next((name for name, param in cls.declared().items() if param.int8), None)

    @property
    def int8_mode(self) -> int:
        """ncnn's `int8_scale_term` or `quantize_term`. It is 0 for a layer in floats."""
        return getattr(self, self.int8_param() or "", 0)

    def with_int8_mode(self, mode: int) -> Self:
        return self if mode == self.int8_mode else self.edited(**{str(self.int8_param()): mode})

    def with_scales(self, kernel: WeightSpec, block_size: int = 1) -> WeightSpec:
        """The kernel's declaration, with its scales if the layer is quantised."""
        quantization = KernelQuantization(
            f"{kernel.name}_scale", block_size, symmetric=self.symmetric
        )
        return kernel.with_quantization(quantization) if self.int8_mode else kernel

    def kernel(self, weights: Weights, name: str = "weight") -> Quantized:
        quantization = next(spec.quantization for spec in self.weights() if spec.name == name)
        assert quantization
        scale, integers = weights[quantization.scale], weights.get(f"{name}_integers")
        return Quantized(
            quantization.integers(weights[name], scale) if integers is None else integers, scale
        )


class Calibrated(Quantizable):
    """A type that quantises its input by a stored scale, unless it gets int8 already."""

    takes_int8: bool = False

    def stored_scales(self, kernel: WeightSpec, count: int) -> Iterator[WeightSpec]:
        if self.int8_mode:
            yield from (scale_of(kernel, (count,)), activation_scale("input_scale"))

    def quantize_input(self, weights: Weights, x: Array) -> Array:
        return x if self.takes_int8 else int8.quantize(x, weights["input_scale"])

    def int8_product(
        self, weights: Weights, integers: Array, product: Callable[[Array, Array], Array]
    ) -> Array:
        """The real value of a bilinear product of the input's integers and the kernel's."""
        kernel, scale = self.kernel(weights), weights["input_scale"]
        outputs = kernel.integers.shape[-1]
        total = int8.exact(product, integers, kernel.integers, kernel.integers.size // outputs)
        return total * int8.step_size(scale * kernel.scale).repeat(outputs // len(kernel.scale))


class Blocks(NamedTuple):
    """What the three digits of a `quantize_term` of 400 or more say."""

    bits: int
    scales_input: bool
    size: int


class BlockQuantizable(Quantizable):
    """A type whose kernels `(in, out)` can also have few bits, and a scale for each few inputs."""

    @property
    def blocks(self) -> Blocks | None:
        if self.int8_mode < _FIRST_BLOCK_MODE:
            return None
        return Blocks(
            self.int8_mode // 100, bool(self.int8_mode // 10 % 10), 32 << self.int8_mode % 10
        )

    def check(self) -> None:
        super().check()
        known = self.int8_mode // 100 in (4, 6, 8) and self.int8_mode % 100 in (0, 1, 2, 10, 11, 12)
        if self.int8_mode in (4, 5, 6) or (self.blocks and not known):
            raise Error(f"has the quantize_term {self.int8_mode}, which ncnn does not know")

    def with_scales(self, kernel: WeightSpec, block_size: int = 1) -> WeightSpec:
        if not (blocks := self.blocks):
            return super().with_scales(kernel, block_size)
        quantization = KernelQuantization(
            f"{kernel.name}_scale", blocks.size, blocks.bits, packed=True
        )
        return replace(kernel, tagged=False).with_quantization(quantization)

    def block_scales(self, *kernels: WeightSpec) -> Iterator[WeightSpec]:
        blocks = self.blocks
        assert blocks
        for kernel in kernels:
            inputs, outputs = kernel.shape
            yield scale_of(kernel, (outputs, -(-inputs // blocks.size)), (1, 0))
        for kernel in kernels if blocks.scales_input else ():
            name = f"{kernel.name}_input_scale"
            yield WeightSpec(name, kernel.shape[:1], role=Role.WEIGHT_SCALE, mean=1.0)

    def block_product(self, weights: Weights, name: str, x: Array) -> Array:
        blocks = self.blocks
        assert blocks
        kernel, x = self.kernel(weights, name), x * weights.get(f"{name}_input_scale", 1)
        if blocks.bits == 8:
            return int8.block_matmul(x, kernel, blocks.size)
        sizes = int8.step_size(kernel.scale).repeat(blocks.size, 0)[: len(kernel.integers)]
        return matmul(x, kernel.integers * sizes)
