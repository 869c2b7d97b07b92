"""Convolution and its transpose, over any number of spatial axes."""

import jax.numpy as jnp
from jax import Array

from jaxnn.errors import Error
from jaxnn.layers import cpu
from jaxnn.layers.definitions import Geometry, Part
from jaxnn.layers.padding import Padding, pad
from jaxnn.layers.windows import Sizes, per_axis, spans


def _computed(a: Array, b: Array, geometry: Geometry, part: Part) -> Array:
    dtype = jnp.result_type(a, b)
    if not jnp.issubdtype(dtype, jnp.inexact):
        dtype = jnp.dtype(jnp.int32 if geometry.exact else jnp.float32)
    return cpu.convolve(a.astype(dtype), b.astype(dtype), geometry, part)


def _pairs(padding: Padding, rank: int) -> tuple[tuple[int, int], ...]:
    return (*((before, after) for before, after in padding), *[(0, 0)] * (rank - len(padding)))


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
    exact: bool = False,
) -> Array:
    """Cross-correlates `x`, `(*spatial, in)`, with a kernel `(*window, in / groups, out)`.

    `exact` keeps to plain sums, for whole numbers: Winograd's form is off by about 1e-6. Integer
    arrays are then summed in int32, and otherwise in float32.

    >>> convolution(jnp.ones((8, 8, 3)), jnp.ones((3, 3, 3, 16)), stride=2).shape
    (3, 3, 16)
    """
    rank = x.ndim - 1
    if (
        kernel.ndim != rank + 2
        or x.shape[-1] != kernel.shape[-2] * groups
        or kernel.shape[-1] % groups
    ):
        raise Error(f"cannot convolve {x.shape} with a kernel {kernel.shape} in {groups} groups")
    if pad_value:
        x, padding = pad(x, padding, pad_value), ()
    steps = per_axis(stride, rank), per_axis(dilation, rank)
    geometry = Geometry(x.shape, kernel.shape, *steps, _pairs(padding, rank), exact)
    geometry.output  # noqa: B018 (It refuses too small an input.)
    y = _computed(x[None], kernel, geometry, Part.OUTPUT)[0]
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
    exact: bool = False,
) -> Array:
    """Adds a copy of the kernel, `(*window, in / groups, out)`, for each element of `x`.

    `crop` is removed from the ends of each axis of the result. Where negative, it extends them.

    >>> deconvolution(jnp.ones((4, 1)), jnp.ones((3, 1, 1)), stride=2)[:, 0].tolist()
    [1.0, 1.0, 2.0, 1.0, 2.0, 1.0, 2.0, 1.0, 1.0]
    """
    rank = x.ndim - 1
    stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
    *window, inputs, outputs = kernel.shape
    cuts = _pairs(crop, rank)
    full = [
        (n - 1) * step + span for n, step, span in zip(x.shape, stride, spans(window, dilation))
    ]
    size = [n - sum(pair) for n, pair in zip(full, cuts)]
    if min(size) < 1:
        raise Error("crops away a whole axis")
    if x.shape[-1] != inputs * groups or outputs % groups:
        raise Error(f"cannot spread {x.shape} by a kernel {kernel.shape} in {groups} groups")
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
    return y if bias is None else y + bias
