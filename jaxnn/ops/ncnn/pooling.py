"""The pooling types."""

import math
from collections.abc import Sequence
from enum import IntEnum

import jax.numpy as jnp
from jax import Array

from jaxnn import layers
from jaxnn.core import Layout, Shape, Weights
from jaxnn.errors import Error, Limit
from jaxnn.layers import cpu
from jaxnn.layers.arithmetic import sqrt
from jaxnn.layers.padding import Padding
from jaxnn.layers.windows import Sizes
from jaxnn.ops.ncnn import mat
from jaxnn.ops.ncnn.declaration import UNSET, Layer, param
from jaxnn.ops.ncnn.spatial import Spatial


class Method(IntEnum):
    MAX = 0
    AVERAGE = 1


class PadMode(IntEnum):
    FULL = 0
    VALID = 1
    SAME_UPPER = 2
    SAME_LOWER = 3


class Pooling1D(Spatial, index=82):
    """Pools `(channels, w)` by windows, to a given size, or as a whole."""

    rank = 1

    pooling_type: Method = param(0)
    kernel_w: int = param(1)
    stride_w: int = param(2, 1)
    pad_left: int = param(3)
    pad_right: int = param(14, like="pad_left")
    global_pooling: bool = param(4)
    pad_mode: PadMode = param(5)
    avgpool_count_include_pad: bool = param(6)
    adaptive_pooling: bool = param(7)
    out_w: int = param(8)

    def check(self) -> None:
        if self.global_pooling:
            return
        Limit.AXIS.check(max(*self.stride, *self.per_axis("out"), *map(max, self.pads)))
        if self.adaptive_pooling:
            if any(size < 1 and size != UNSET for size in self.per_axis("out")):
                raise Error("needs a positive output size")
        elif min(*self.window, *self.stride) < 1:
            raise Error("needs a positive kernel size and stride")

    def conform(self, x: Shape) -> Sequence[Shape]:
        return [self.image(x)]

    def padding(self, size: Sizes) -> Padding:
        if self.pad_mode in (PadMode.SAME_UPPER, PadMode.SAME_LOWER):
            return self.same(size, self.window, lower=self.pad_mode is PadMode.SAME_LOWER)
        if self.pad_mode is PadMode.VALID:
            return self.pads
        padding = []
        for n, (before, after), window, step in zip(size, self.pads, self.window, self.stride):
            # C's remainder, which is negative where the window is larger than the input.
            rest = int(math.fmod(n + before + after - window, step))
            padding.append((before, after + (step - rest if rest else 0)))
        return padding

    def __call__(self, weights: Weights, x: Array) -> Array:
        reduction = jnp.max if self.pooling_type is Method.MAX else jnp.mean
        if self.global_pooling:
            elements = x.reshape(-1, x.shape[-1])
            return (
                cpu.column_sums(elements) / len(elements) if self.pooling_type else elements.max(0)
            )
        if self.adaptive_pooling:
            size = [n if out == UNSET else out for n, out in zip(x.shape, self.per_axis("out"))]
            return layers.adaptive_pool(x, size, reduction)
        padding = self.padding(x.shape)
        if self.pooling_type is Method.MAX:
            return layers.max_pool(x, self.window, self.stride, padding)
        if self.avgpool_count_include_pad:
            return layers.average_pool(layers.pad(x, padding), self.window, self.stride)
        # ncnn leaves out the explicit pads only, so the padding of the SAME modes is counted.
        skipped = padding if self.pad_mode is PadMode.FULL else self.pads
        counted = [(a - c, b - d) for (a, b), (c, d) in zip(padding, skipped)]
        return layers.average_pool(layers.pad(x, counted), self.window, self.stride, skipped)


class Pooling(Pooling1D, index=21):
    """Pools `(c, h, w)` by windows, to a given size, or as a whole."""

    rank = 2

    kernel_h: int = param(11, like="kernel_w")
    stride_h: int = param(12, like="stride_w")
    pad_top: int = param(13, like="pad_left")
    pad_bottom: int = param(15, like="pad_top")
    out_h: int = param(18, like="out_w")


class Pooling3D(Pooling, index=86):
    """Pools `(c, d, h, w)` by windows, to a given size, or as a whole."""

    rank = 3

    kernel_d: int = param(21, like="kernel_w")
    stride_d: int = param(22, like="stride_w")
    pad_front: int = param(23, like="pad_left")
    pad_behind: int = param(16, like="pad_front")
    out_d: int = param(28, like="out_w")


class StatisticsPooling(Layer, index=72):
    """The mean of each channel, and then optionally the standard deviation of each."""

    include_stddev: bool = param(0)

    def __call__(self, weights: Weights, x: Array) -> Array:
        x = x.reshape(mat.sizes(x.shape)["c"], -1)
        return jnp.concatenate([x.mean(1), sqrt(x.var(1))]) if self.include_stddev else x.mean(1)


class SPP(Layer, index=34):
    """Spatial pyramid pooling: the channels pooled to 1x1, 2x2, 4x4 and so on, as one vector."""

    needs = Layout.CHANNELS_LAST

    pooling_type: Method = param(0)
    pyramid_height: int = param(1, 1, least=1)

    def check(self) -> None:
        if self.pyramid_height > 15:
            raise Error("has more bins than an integer can count")

    def conform(self, x: Shape) -> Sequence[Shape]:
        return [mat.viewed(x, "chw")]

    def __call__(self, weights: Weights, x: Array) -> Array:
        pool = layers.max_pool if self.pooling_type is Method.MAX else layers.average_pool
        levels = []
        for bins in (2**level for level in range(self.pyramid_height)):
            window = [-(-size // bins) for size in x.shape[:2]]
            margins = [(elements * bins - size + 1) // 2 for elements, size in zip(window, x.shape)]
            pooled = pool(layers.pad(x, [(n, n) for n in margins]), window, window)
            levels.append(pooled[:bins, :bins].transpose(2, 0, 1).ravel())
        return jnp.concatenate(levels)
