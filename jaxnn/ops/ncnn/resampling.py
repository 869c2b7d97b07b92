"""The types that interpolate."""

from collections.abc import Sequence
from enum import IntEnum

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn import layers
from jaxnn.core import Layout, Shape, Weights
from jaxnn.errors import Error
from jaxnn.layers.resize import Method
from jaxnn.layers.sampling import Border
from jaxnn.ops.ncnn import expressions, mat
from jaxnn.ops.ncnn.declaration import MANY, Layer, param


class Resize(IntEnum):
    NEAREST = 1
    BILINEAR = 2
    BICUBIC = 3


class Sample(IntEnum):
    BILINEAR = 1
    NEAREST = 2
    BICUBIC = 3


class Outside(IntEnum):
    ZEROS = 1
    BORDER = 2
    REFLECTION = 3


_METHODS: dict[str, Method] = {"NEAREST": "nearest", "BILINEAR": "linear", "BICUBIC": "cubic"}
_BORDERS: dict[str, Border] = {"ZEROS": "zeros", "BORDER": "edge", "REFLECTION": "reflect"}


class Interp(Layer, index=50):
    """Resizes by factors, to a size or an expression, or to the size of a second input."""

    needs = Layout.CHANNELS_LAST

    resize_type: Resize = param(0)
    height_scale: float = param(1, 1.0)
    width_scale: float = param(2, 1.0)
    output_height: int = param(3)
    output_width: int = param(4)
    dynamic_target_size: bool = param(5)
    align_corner: bool = param(6)
    size_expr: str = param(9, "")

    def check(self) -> None:
        expressions.check(self.size_expr)

    def arity(self) -> range:
        return range(1 + (self.dynamic_target_size and not self.size_expr), MANY + 1)

    def conform(self, x: Shape, *others: Shape) -> Sequence[Shape]:
        if len(x) > 3:
            raise Error("expects shape (c, h, w)")
        return [(*x, 1, 1) if len(x) == 1 else x, *others]

    def size(self, blobs: Sequence[dict[str, int]]) -> Shape:
        if self.size_expr:
            width, height, *_ = *expressions.evaluate(self.size_expr, blobs), blobs[0]["h"]
            return height, width
        if self.dynamic_target_size:
            return blobs[1]["h"], blobs[1]["w"]
        if self.output_height and self.output_width:
            return self.output_height, self.output_width
        return tuple(int(np.float32(s) * blobs[0][axis]) for s, axis in zip(self.scales, "hw"))

    @property
    def scales(self) -> tuple[float, float]:
        return self.height_scale, self.width_scale

    def __call__(self, weights: Weights, *xs: Array) -> Array:
        x = xs[0]
        blobs = [mat.sizes(Layout.CHANNELS_LAST.file_shape(each.shape)) | {"n": 1} for each in xs]
        first = 3 - x.ndim  # The rows of a matrix are its channels.
        size = self.size(blobs)[first:]
        if min(size) < 1:
            raise Error(f"would give an output of size {size}")
        cubic = self.resize_type is Resize.BICUBIC
        if size == x.shape[:-1] and not cubic:
            return x
        steps = []
        given = (self.output_height, self.output_width)[first:]
        for old, new, scale, fixed in zip(x.shape, size, self.scales[first:], given):
            by_size = fixed or self.dynamic_target_size or self.size_expr
            kept = old == new and self.resize_type is Resize.BILINEAR
            steps.append(old / new if by_size or kept else 1 / scale)
        method = _METHODS[self.resize_type.name]
        return layers.resize(x, size, method, align_corners=self.align_corner, steps=steps)


class GridSample(Layer, index=97):
    """Samples the first input at the coordinates in the second, as PyTorch does."""

    needs = Layout.CHANNELS_LAST

    sample_type: Sample = param(0, Sample.BILINEAR)
    padding_mode: Outside = param(1, Outside.ZEROS)
    align_corner: bool = param(2)
    permute_fusion: bool = param(3)

    def conform(self, x: Shape, grid: Shape) -> Sequence[Shape]:
        coordinates = grid[0] if self.permute_fusion else grid[-1]
        if len(x) not in (3, 4) or len(grid) != len(x) or coordinates != len(x) - 1:
            raise Error("needs an image or a volume, and a grid with a coordinate for each axis")
        return x, grid

    def __call__(self, weights: Weights, x: Array, grid: Array) -> Array:
        return layers.grid_sample(
            x,
            grid if self.permute_fusion else jnp.moveaxis(grid, -1, 0),
            _METHODS[self.sample_type.name],
            border=_BORDERS[self.padding_mode.name],
            align_corners=self.align_corner,
        )
