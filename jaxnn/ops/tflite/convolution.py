"""Convolutions of `(batch, *spatial, channels)`."""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn import layers
from jaxnn.core.named_calls import named_call
from jaxnn.errors import Error, require
from jaxnn.layers.cpu import winograd
from jaxnn.layers.padding import Padding, halves, same_padding
from jaxnn.layers.windows import Sizes, spans
from jaxnn.ops.tflite.declaration import Operator
from jaxnn.ops.tflite.linear import Filter, rounded_to_bytes
from jaxnn.ops.tflite.operands import vector

SAME, VALID = 0, 1


def per_sample(function: Callable[..., Any], *xs: Array, rank: int = 4) -> Any:
    if any(x.ndim != rank for x in xs):
        raise Error(f"expects {rank} axes, with the batch first and the channels last")
    if len(xs[0]) == 1:  # XLA's CPU code is better without the axis.
        return jax.tree.map(lambda y: y[None], function(*(x[0] for x in xs)))
    return jax.vmap(function)(*xs)


class Strided(Operator, abstract=True):
    padding: int = SAME
    stride_w: int = 0
    stride_h: int = 0

    @property
    def stride(self) -> tuple[int, ...]:
        return self.stride_h, self.stride_w

    def check(self) -> None:
        super().check()
        if min(self.stride) < 1:
            raise Error("needs positive strides")

    def pads(self, size: Sizes, span: Sizes) -> Padding:
        if self.padding == VALID:
            return [(0, 0)] * len(span)
        return list(map(same_padding, size, span, self.stride))


class CONV_2D(Strided, Filter):
    kernel_axes: ClassVar[Mapping[int, tuple[int, ...]]] = {1: (1, 2, 3, 0)}

    dilation_w_factor: int = 1
    dilation_h_factor: int = 1

    @property
    def dilation(self) -> tuple[int, ...]:
        return self.dilation_h_factor, self.dilation_w_factor

    def check(self) -> None:
        super().check()
        require(min(self.dilation) > 0, "needs positive dilations")

    @property
    def has_bytes(self) -> bool:
        """Whether it is a product of int8 with no zero point in the kernel, plus a stored bias."""
        x, kernel, bias = self.parts(self.ins)
        is_stored = not bias or (bias.bits == 32 and 2 in self.stored)
        are_bytes = x.dtype == "int8" and kernel.dtype in ("int8", "int4")
        return are_bytes and not any(kernel.zero_points) and is_stored

    def hybrid(self, x: Array) -> Array:
        is_plain = len(set(self.ins[1].scales)) == 1 and x.shape[-1:] == self.ins[1].shape[-2:-1]
        return rounded_to_bytes(x, range(1, x.ndim), symmetric=is_plain)

    def product(self, x: Array, kernel: Array, *_: Any) -> Array:
        window = self.ins[1].shape[:-2]
        padding = self.pads(x.shape[1:], spans(window, self.dilation))
        require(
            x.ndim == len(window) + 2, f"expects {len(window) + 2} axes, with the channels last"
        )
        groups, rest = divmod(x.shape[-1], kernel.shape[-2])
        declared = self.ins[0].shape[-1:]
        if rest or not groups or (declared not in ((), x.shape[-1:]) and kernel.shape[-2] == 1):
            raise Error(f"expects {declared[0] if declared else kernel.shape[-2]} channels, last")

        def convolve(x: Array, kernel: Array) -> Array:
            if kernel.shape[:-2] != window:  # It has been prepared.
                return winograd.convolution(layers.pad(x, padding)[None], kernel)[0]
            geometry: Any = {"stride": self.stride, "dilation": self.dilation, "padding": padding}
            if x.dtype == jnp.int8:  # It is as stored, and not centred.
                geometry["pad_value"] = int(self.ins[0].zero_point)
            return layers.convolution(
                x, kernel, groups=groups, exact=self.out.quantized, **geometry
            )

        def each(x: Array, kernel: Array) -> Array:
            return per_sample(lambda x: convolve(x, kernel), x, rank=len(window) + 2)

        if self.padding != SAME or max(self.stride) == 1 or max(window) == 1:
            return each(x, kernel)  # Its padding does not depend on the size.
        steps = {"stride": self.stride, "dilation": self.dilation}
        return named_call("same_convolution", each, x, kernel, **steps)


class DEPTHWISE_CONV_2D(CONV_2D):
    kernel_axes: ClassVar = {1: (1, 2, 0, 3)}

    def hybrid(self, x: Array) -> Array:
        return rounded_to_bytes(x, range(1, x.ndim), symmetric=False)


class CONV_3D(CONV_2D):
    kernel_axes: ClassVar = {1: (0, 1, 2, 3, 4)}

    stride_d: int = 0
    dilation_d_factor: int = 1

    @property
    def stride(self) -> tuple[int, ...]:
        return self.stride_d, *super().stride

    @property
    def dilation(self) -> tuple[int, ...]:
        return self.dilation_d_factor, *super().dilation


class TRANSPOSE_CONV(Strided, Filter):
    kernel_axes: ClassVar = {1: (1, 2, 3, 0)}
    trained: ClassVar = {1: "weight", 3: "bias"}
    roles = (2, 1, 3)

    def hybrid(self, x: Array) -> Array:
        return rounded_to_bytes(x, range(1, x.ndim), symmetric=False)

    def crop(self, size: Sizes, window: Sizes, operands: Sequence[Any]) -> Padding:
        return _crop(self, size, window, operands[0])

    def product(self, x: Array, kernel: Array, *operands: Any) -> Array:
        require(x.ndim == 4, "expects 4 axes, with the batch first and the channels last")
        crop = self.crop(x.shape[1:], kernel.shape[:2], operands)
        return per_sample(
            lambda x: layers.deconvolution(
                x, jnp.asarray(kernel), stride=self.stride, crop=crop, exact=self.out.quantized
            ),
            x,
        )


class CONV_3D_TRANSPOSE(CONV_3D):
    kernel_axes: ClassVar = {1: (0, 1, 2, 4, 3)}
    trained: ClassVar = TRANSPOSE_CONV.trained
    roles = TRANSPOSE_CONV.roles

    def product(self, x: Array, kernel: Array, *operands: Any) -> Array:
        require(x.ndim == 5, "expects 5 axes, with the batch first and the channels last")
        crop = _crop(self, x.shape[1:], spans(kernel.shape[:3], self.dilation), operands[0])
        geometry: Any = {"stride": self.stride, "dilation": self.dilation, "crop": crop}
        return per_sample(
            lambda x: layers.deconvolution(x, jnp.asarray(kernel), **geometry), x, rank=5
        )


def _crop(op: Strided, size: Sizes, window: Sizes, shape: Any) -> Padding:
    """What to remove from a full transposed convolution, to leave the shape that is asked for."""
    wanted = vector(shape, len(window) + 2)[1:-1]
    full = (np.subtract(size[: len(window)], 1) * op.stride + window).tolist()
    firsts = [before for before, _ in op.pads(wanted, window)]
    return [(first, n - first - goal) for first, n, goal in zip(firsts, full, wanted)]


class Convolution2DTransposeBias(TRANSPOSE_CONV):
    """MediaPipe's."""

    trained: ClassVar = {1: "weight", 2: "bias"}
    roles = (0, 1, 2)

    @classmethod
    def parse_custom_options(cls, data: bytes) -> dict[str, Any]:
        padding, stride_w, stride_h = struct.unpack_from("<3i", data)
        return {"padding": padding - 1, "stride_w": stride_w, "stride_h": stride_h}

    def custom_options(self) -> bytes:
        return struct.pack("<3i", self.padding + 1, self.stride_w, self.stride_h)

    def crop(self, size: Sizes, window: Sizes, operands: Sequence[Any]) -> Padding:
        axes = zip(size, window, self.stride)
        return [halves(max(k - (n - 1) % s - 1, 0) * (self.padding == SAME)) for n, k, s in axes]
