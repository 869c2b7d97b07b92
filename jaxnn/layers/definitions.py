"""Convolution and pooling as `lax` defines them. The CPU forms are tested equal to these."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn.layers.linear import PRECISION
from jaxnn.layers.padding import pad
from jaxnn.layers.shapes import Shape
from jaxnn.layers.varying import varying_like
from jaxnn.layers.windows import positions, spans


class Part(IntEnum):
    """Inputs and outputs are `(batch, *spatial, channels)`."""

    INPUT = 0
    KERNEL = 1
    OUTPUT = 2


@dataclass(frozen=True)
class Geometry:
    """The shapes and settings of a convolution. Negative padding crops."""

    input: Shape
    """Without the batch."""
    kernel: Shape
    stride: Shape
    dilation: Shape
    padding: tuple[tuple[int, int], ...]
    exact: bool = False
    """Whether the sums of whole numbers must come out exactly."""
    in_bfloat16: bool = False
    """Whether a form may round the factors to bfloat16."""

    @property
    def window(self) -> Shape:
        return self.kernel[:-2]

    @property
    def groups(self) -> int:
        return self.input[-1] // self.kernel[-2]

    @property
    def output(self) -> Shape:
        padded = [size + sum(pair) for size, pair in zip(self.input, self.padding)]
        return *positions(padded, spans(self.window, self.dilation), self.stride), self.kernel[-1]

    @property
    def unpadded(self) -> "Geometry":
        """For an input that has been padded already."""
        size = (n + sum(pair) for n, pair in zip(self.input, self.padding))
        return replace(self, input=(*size, self.input[-1]), padding=((0, 0),) * len(self.padding))

    def padded(self, x: Array) -> Array:
        return pad(x, [(0, 0), *self.padding])

    def shape(self, part: Part, batch: int) -> Shape:
        return ((batch, *self.input), self.kernel, (batch, *self.output))[part]


def convolve(a: Array, b: Array, geometry: Geometry, part: Part) -> Array:
    """One part from the other two, by `lax.conv_general_dilated` or JAX's transposes of it."""
    if part is not Part.OUTPUT:
        a, b = varying_like((a, b))
        forward = partial(convolve, geometry=geometry, part=Part.OUTPUT)
        linear = partial(forward, b=a) if part is Part.INPUT else partial(forward, a)
        like = jnp.zeros_like(b, shape=geometry.shape(part, b.shape[0]))
        return jax.linear_transpose(linear, like)(b)[0]
    reach = spans(geometry.window, geometry.dilation)
    if any(min(pair) < 0 or max(pair) >= n for pair, n in zip(geometry.padding, reach)):
        # XLA's CPU code can read beyond the array if a convolution or its transpose crops.
        return convolve(geometry.padded(a), b, geometry.unpadded, part)
    spatial = "DHW"[-len(geometry.window) :]
    return lax.conv_general_dilated(
        a,
        b,
        geometry.stride,
        geometry.padding,
        rhs_dilation=geometry.dilation,
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=geometry.groups,
        precision=PRECISION,
        preferred_element_type=jnp.int32 if a.dtype == jnp.int8 else None,
    )


def reduce_windows(x: Array, combine: Callable[..., Array], window: Shape, stride: Shape) -> Array:
    """`combine` is `lax.add` or `lax.max`, which has a gradient only from the constant `-inf`."""
    identity = np.array(-np.inf if combine is lax.max else 0, x.dtype)
    return lax.reduce_window(x, identity, combine, (*window, 1), (*stride, 1))
