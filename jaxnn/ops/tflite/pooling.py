"""Pooling of `(batch, h, w, channels)`. Padding is never counted."""

import math
import struct
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxnn import layers
from jaxnn.errors import Error, require
from jaxnn.layers.arithmetic import sqrt
from jaxnn.ops.tflite.convolution import Strided, per_sample
from jaxnn.ops.tflite.declaration import Fused, Movement
from jaxnn.ops.tflite.operands import Real


class Pool(Strided, Fused, abstract=True):
    filter_width: int = 0
    filter_height: int = 0

    @property
    def window(self) -> tuple[int, int]:
        return self.filter_height, self.filter_width

    def check(self) -> None:
        super().check()
        if min(self.window) < 1:
            raise Error("needs a positive window")

    def pooled(self, pool: Any, x: Array) -> Array:
        padding = self.pads(x.shape[1:], self.window)
        return per_sample(lambda x: pool(x, self.window, self.stride, padding), x)


class AVERAGE_POOL_2D(Pool):
    def compute(self, x: Real) -> Array:
        return self.pooled(layers.average_pool, x)

    def integers(self, x: Array) -> Array:
        # LiteRT does not rescale here.
        stored = x + self.ins[0].zero_point
        return self.pooled(layers.quantized_average_pool, stored) - self.out.zero_point


class MAX_POOL_2D(Movement, Pool):
    only_moves = False

    def compute(self, x: Real) -> Array:
        return self.pooled(layers.max_pool, x)


class L2_POOL_2D(Pool):
    def compute(self, x: Real) -> Array:
        return sqrt(self.pooled(layers.average_pool, jnp.square(x)))


class _MediaPipePool(Pool, abstract=True):
    @classmethod
    def parse_custom_options(cls, data: bytes) -> dict[str, Any]:
        padding, *rest = struct.unpack_from("<6i", data)
        names = "stride_w", "stride_h", "filter_width", "filter_height", "fused_activation_function"
        return {"padding": padding - 1, **dict(zip(names, rest))}

    def custom_options(self) -> bytes:
        sizes = self.stride_w, self.stride_h, self.filter_width, self.filter_height
        return struct.pack("<6i16x", self.padding + 1, *sizes, self.fused_activation_function)


class MaxPoolingWithArgmax2D(_MediaPipePool):
    """MediaPipe's. The second output is the place in the window, plus 0.1."""

    def compute(self, x: Real) -> tuple[Array, Array]:
        def windows(x: Array, window: Any, stride: Any, padding: Any) -> Array:
            return layers.unfold(layers.pad(x, padding, -jnp.inf), window, stride)

        elements = self.pooled(windows, x)
        return elements.max(-2), elements.argmax(-2).astype(x.dtype) + 0.1


class MaxUnpooling2D(_MediaPipePool):
    """MediaPipe's. It puts each value where MaxPoolingWithArgmax2D found it."""

    def compute(self, x: Real, places: Array) -> Array:
        require(x.shape == places.shape, "needs a place for each value")
        size = [n * elements for n, elements in zip(x.shape[1:], self.window)]

        def unpool(x: Array, places: Array) -> Array:
            chosen = places.astype(int)[..., None, :] == jnp.arange(math.prod(self.window))[:, None]
            full = [(n - 1) * s + k for n, s, k in zip(x.shape, self.stride, self.window)]
            y = layers.fold(jnp.where(chosen, x[..., None, :], 0), full, self.window, self.stride)
            return layers.pad(y, [(0, goal - n) for goal, n in zip(size, full)])

        return per_sample(unpool, x, places)
