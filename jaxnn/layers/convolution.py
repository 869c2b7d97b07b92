"""Convolution and its transpose, over any number of spatial axes."""

import jax.numpy as jnp
from jax import Array, lax

from jaxnn.layers import cpu
from jaxnn.layers.linear import PRECISION
from jaxnn.layers.padding import Padding, pad
from jaxnn.layers.windows import Sizes, per_axis, positions, spans


def convolution(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    *,
    stride: int | Sizes = 1,
    dilation: int | Sizes = 1,
    padding: Padding = (),
    pad_value: float = 0.0,
    groups: int = 1,
) -> Array:
    """Cross-correlates `x`, `(*spatial, in)`, with a kernel `(*window, in / groups, out)`.

    >>> convolution(jnp.ones((8, 8, 3)), jnp.ones((3, 3, 3, 16)), stride=2).shape
    (3, 3, 16)
    """
    stride, dilation = per_axis(stride, x.ndim - 1), per_axis(dilation, x.ndim - 1)
    x = pad(x, padding, pad_value)
    positions(x.shape, spans(kernel.shape[:-2], dilation), stride)  # Refuses too small an input.
    if form := cpu.convolution_form(kernel.shape, groups):
        y = form(x, kernel, stride, dilation)
    else:
        y = _definition(x, kernel, stride, dilation, groups)
    return y if bias is None else y + bias


def deconvolution(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    *,
    stride: int | Sizes = 1,
    dilation: int | Sizes = 1,
    crop: Padding = (),
    groups: int = 1,
) -> Array:
    """Adds a copy of the kernel, `(*window, in / groups, out)`, for each cell of `x`.

    `crop` is removed from the ends of each axis of the result. Where negative, it extends them.

    >>> deconvolution(jnp.ones((4, 1)), jnp.ones((3, 1, 1)), stride=2)[:, 0].tolist()
    [1.0, 1.0, 2.0, 1.0, 2.0, 1.0, 2.0, 1.0, 1.0]
    """
    rank = x.ndim - 1
    stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
    span = spans(kernel.shape[:-2], dilation)
    padding = [
        (extent - 1 - before, extent - 1 - after)
        for extent, (before, after) in zip(span, crop or [(0, 0)] * rank)
    ]
    spread = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, step - 1) for step in (*stride, 1)])
    flipped = jnp.flip(kernel, range(rank))
    return convolution(spread, flipped, bias, dilation=dilation, padding=padding, groups=groups)


def _definition(x: Array, kernel: Array, stride: Sizes, dilation: Sizes, groups: int) -> Array:
    spatial = "DHW"[4 - x.ndim :]
    return lax.conv_general_dilated(
        x[None],
        kernel,
        stride,
        "VALID",
        rhs_dilation=dilation,
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=groups,
        precision=PRECISION,
    )[0]
