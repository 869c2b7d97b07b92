"""Convolution and its transpose, over any number of spatial axes."""

import operator
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxnn.errors import Error, require
from jaxnn.layers import cpu
from jaxnn.layers.arithmetic import biased
from jaxnn.layers.definitions import Geometry, Part
from jaxnn.layers.padding import PaddingLike, pad, pairs, window_padding
from jaxnn.layers.shapes import expect, expect_per_channel
from jaxnn.layers.windows import Sizes, per_axis, spans


def _computed(a: Array, b: Array, geometry: Geometry, part: Part) -> Array:
    dtype = jnp.result_type(a, b)
    is_bytes = geometry.exact and a.dtype == b.dtype == jnp.int8 and part is Part.OUTPUT
    if not jnp.issubdtype(dtype, jnp.inexact) and not (is_bytes and cpu.suits_bytes(geometry)):
        dtype = jnp.dtype(jnp.int32 if geometry.exact else jnp.float32)
    return cpu.convolve(a.astype(dtype), b.astype(dtype), geometry, part)


def _check(x: Array, kernel: Array, bias: Array | None, groups: int) -> None:
    if kernel.ndim < 3 or kernel.shape[-1] % groups:
        wanted = f"(*window, in / {groups}, a multiple of {groups})" if groups > 1 else None
        raise Error(
            f"expects `kernel` of shape {wanted or '(*window, in, out)'}, but got {kernel.shape}"
        )
    expect("x", x, *"dhw"[-(kernel.ndim - 2) :], kernel.shape[-2] * groups)
    expect_per_channel(kernel.shape[-1:], bias=bias)


def convolution(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    *,
    stride: int | Sizes = 1,
    dilation: int | Sizes = 1,
    padding: PaddingLike = (),
    pad_value: float = 0.0,
    groups: int = 1,
    exact: bool = False,
) -> Array:
    """Cross-correlates `x`, `(*spatial, in)`, with a kernel `(*window, in / groups, out)`.

    Args:
        bias: `(out,)`.
        padding: "SAME" or "VALID" as in `lax`, ncnn's "SAME_UPPER" or "SAME_LOWER", one number, or
            a number or a pair for each axis. By default there is none.
        exact: Keeps to plain sums, for whole numbers: Winograd's form is off by about 1e-6. Integer
            arrays are then summed in int32, and otherwise in float32.

    >>> convolution(jnp.ones((8, 8, 3)), jnp.ones((3, 3, 3, 16)), stride=2, padding="SAME").shape
    (4, 4, 16)
    """
    _check(x, kernel, bias, groups)
    stride, dilation = per_axis(stride, rank := x.ndim - 1), per_axis(dilation, rank)
    widths = window_padding(padding, x.shape, spans(kernel.shape[:-2], dilation), stride)
    if pad_value:
        x, widths = pad(x, widths, pad_value), pairs((), rank)
    geometry = Geometry(x.shape, kernel.shape, stride, dilation, widths, exact)
    geometry.output  # noqa: B018 (It refuses too small an input.)
    y = _computed(x[None], kernel, geometry, Part.OUTPUT)[0]
    return biased(y, bias)


def _cuts(rule: str, sizes: Sizes, span: Sizes, stride: Sizes) -> tuple[tuple[int, int], ...]:
    widths = window_padding(rule, list(map(operator.mul, sizes, stride)), span, stride)
    # A window that is shorter than the stride leaves the end of the result to be filled.
    return tuple((a, b + min(n - step, 0)) for (a, b), n, step in zip(widths, span, stride))


def deconvolution(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    *,
    stride: int | Sizes = 1,
    dilation: int | Sizes = 1,
    crop: int | Sequence[int | tuple[int, int]] = (),
    padding: str | None = None,
    groups: int = 1,
    exact: bool = False,
) -> Array:
    """Adds a copy of the kernel, `(*window, in / groups, out)`, for each element of `x`.

    Args:
        x: `(*spatial, in)`.
        bias: `(out,)`.
        crop: What to remove from the ends of each axis of the result. Negative, it extends them.
        padding: Instead of `crop`: "SAME", "SAME_LOWER" or "VALID". The result is then the
            transpose of `convolution` with that rule, in the shape of `lax.conv_transpose`.

    >>> deconvolution(jnp.ones((4, 1)), jnp.ones((3, 1, 1)), stride=2)[:, 0].tolist()
    [1.0, 1.0, 2.0, 1.0, 2.0, 1.0, 2.0, 1.0, 1.0]
    """
    _check(x, kernel, bias, groups)
    rank = x.ndim - 1
    stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
    *window, inputs, outputs = kernel.shape
    cuts = pairs(crop, rank)
    if padding is not None:
        require(
            isinstance(padding, str) and not crop, "takes a rule as `padding`, or else a `crop`"
        )
        cuts = _cuts(padding, x.shape, spans(window, dilation), stride)
    full = [
        (n - 1) * step + span for n, step, span in zip(x.shape, stride, spans(window, dilation))
    ]
    size = [n - sum(pair) for n, pair in zip(full, cuts)]
    if min(size) < 1:
        raise Error("crops away a whole axis")
    # It is the transpose of the convolution that goes the other way.
    back = (
        kernel.reshape(*window, inputs, groups, -1)
        .swapaxes(-1, -3)
        .reshape(*window, -1, x.shape[-1])
    )
    y = _computed(
        back,
        x[None],
        Geometry((*size, outputs), back.shape, stride, dilation, cuts, exact),
        Part.INPUT,
    )[0]
    return biased(y, bias)
