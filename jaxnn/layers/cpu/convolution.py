"""The forms in which XLA runs a convolution and its transposes fastest on a CPU.

`form` chooses among them, from shapes alone. Arrays have a leading batch axis.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce

import jax.numpy as jnp
from jax import Array, lax
from jax.export import is_symbolic_dim
from jax.typing import DTypeLike

from jaxnn.layers import definitions
from jaxnn.layers.cpu import gradients, narrow, patches, transposed, winograd, xla
from jaxnn.layers.definitions import Geometry, Part
from jaxnn.layers.padding import pad
from jaxnn.layers.promotion import standard_promotion
from jaxnn.layers.windows import taps

_FEW_OUTPUTS = 32
"""With more outputs, a matrix product is fast enough to pay for copying a photo's patches."""
_MOST_SPLIT = 16
_ROWS_AT_ONCE = 8
_MOST_IN_CACHE = 5500
"""A larger depthwise kernel and its window overflow the first cache, so it goes row by row."""
_WINOGRAD_TILES = 96
"""So many tiles must share a kernel to pay for transforming it on each call."""


@standard_promotion()
def form(a: Array, b: Array, geometry: Geometry, part: Part) -> Array:
    g, elements = geometry, math.prod(geometry.window)
    if (
        any(map(is_symbolic_dim, a.shape + b.shape))
        or math.prod(g.unpadded.input) >= 2**31  # A gather's indices are int32.
    ):
        return definitions.convolve(a, b, g, part)
    if elements > xla.MOST_TAPS:
        is_plain = part is Part.OUTPUT and g.groups == 1
        return _by_eigen(a, b, g) if is_plain else definitions.convolve(a, b, g, part)
    if part is not Part.OUTPUT:
        a = xla.after(a, b)
    if part is Part.INPUT:
        return transposed.convolution(b, a, g, form)
    if g.in_bfloat16 and part is Part.OUTPUT:
        return narrow.of_bfloat16(a, b, g)
    thin, half = g.input[-1] <= xla.FEW_CHANNELS, a.dtype.itemsize < 4
    if half and (thin or g.groups > 1):  # XLA would round after each term of a written-out sum.
        return form(a.astype(jnp.float32), b.astype(jnp.float32), g, part).astype(a.dtype)
    if g.groups > 1:
        if g.kernel[-2] == 1:
            return (_depthwise if part is Part.OUTPUT else _depthwise_kernel)(a, b, g)
        if g.groups <= _MOST_SPLIT:
            return _each_group(a, b, g, part)
        if part is Part.OUTPUT and g.kernel[-2] * elements <= xla.MOST_TAPS:
            return _narrow_groups(a, b, g)
        return definitions.convolve(a, b, g, part)
    tile = winograd_tile(g, len(a), a.dtype, _WINOGRAD_TILES)
    if part is Part.KERNEL:
        return gradients.of_kernel(a, b, g, tile)
    if tile:
        return winograd.convolution(g.padded(a), winograd.transform_kernel(xla.after(b, a), tile))
    if 1 < elements <= 9 and a.dtype == jnp.float32:
        if thin and g.kernel[-1] <= _FEW_OUTPUTS:
            return _term_by_term(a, b, g)
        if max(g.stride) == 1 and g.kernel[-1] <= min(g.input[-1] // 4, _FEW_OUTPUTS // 2):
            return _few_outputs(a, b, g)
    if elements == 1 or ((thin or a.dtype == jnp.bfloat16) and patches.are_small(g)):
        return _product(patches.matrix(a, g), b.reshape(-1, b.shape[-1])).reshape(len(a), *g.output)
    return _by_eigen(a, b, g)


def winograd_tile(
    g: Geometry, batch: int = 1, dtype: DTypeLike = jnp.float32, fewest: int = 0
) -> int | None:
    """The best tile, if Winograd pays. Its transforms lose too much in half precision."""
    plain = g.window == (3, 3) and {g.groups, *g.stride, *g.dilation} == {1}
    is_wide = min(g.kernel[-2:]) >= 16 and math.prod(g.kernel[-2:]) >= 1024
    if not (plain and is_wide) or g.exact or jnp.finfo(dtype).bits < 32:
        return None
    # The transformed kernel is larger, so enough tiles must share the cost of reading it.
    for tile, least in ((4, 32), (2, 9)):
        if batch * math.prod(-(-size // tile) for size in g.output[:-1]) >= max(least, fewest):
            return tile
    return None


def _taps(x: Array, g: Geometry) -> list[Array]:
    return list(taps(x, (1, *g.window), (1, *g.stride), (1, *g.dilation)))


def _product(rows: Array, kernel: Array) -> Array:
    """As a 1-D convolution it goes to Eigen, which shares it among cores better than YNNPACK."""
    if rows.dtype != jnp.float32 or len(rows) == 1:
        return xla.product(rows, kernel)
    plain = Geometry(rows.shape, (1, *kernel.shape), (1,), (1,), ((0, 0),))
    return definitions.convolve(rows[None], kernel[None], plain, Part.OUTPUT)[0]


def _by_eigen(x: Array, kernel: Array, g: Geometry) -> Array:
    """Copying patches takes most of its time, so a wider window gives several positions at once."""
    (*_, width, outputs), step = g.output, g.stride[-1]
    count = min(_FEW_OUTPUTS // outputs, 16, width // 2)
    if count < 2 or g.dilation[-1] > 1 or g.window[-1] <= step:
        return definitions.convolve(g.padded(x), kernel, g.unpadded, Part.OUTPUT)
    others = [(0, 0)] * (len(g.window) - 1)
    shifted = [pad(kernel, [*others, (i * step, (count - 1 - i) * step)]) for i in range(count)]
    kernel, (before, after) = jnp.concatenate(shifted, -1), g.padding[-1]
    padding = *g.padding[:-1], (before, after + -width % count * step)
    g = replace(g, kernel=kernel.shape, stride=(*g.stride[:-1], count * step), padding=padding)
    y = definitions.convolve(g.padded(x), kernel, g.unpadded, Part.OUTPUT)
    return y.reshape(*y.shape[:-2], -1, outputs)[..., :width, :]


def _weighted_sum(terms: Iterable[Array], kernel: Array) -> Array:
    return reduce(jnp.add, map(jnp.multiply, terms, kernel.reshape(-1, kernel.shape[-1])))


def _term_by_term(x: Array, kernel: Array, g: Geometry) -> Array:
    """A short sum, written out. It copies no patches, and is fused with the activation."""
    x = xla.stored(g.padded(x))
    columns = (column for tap in _taps(x, g) for column in jnp.split(tap, x.shape[-1], -1))
    y = _weighted_sum(columns, kernel)
    # Fused into a pooling that follows, a sum with such a number of channels is not vectorised.
    return xla.stored(y) if y.shape[-1] % 8 else y


def _few_outputs(x: Array, kernel: Array, g: Geometry) -> Array:
    """One product gives every tap's outputs, and so fills the vectors. They are then shifted."""
    x, columns = g.padded(x), jnp.moveaxis(kernel, -2, 0).reshape(kernel.shape[-2], -1)
    products = _product(x.reshape(-1, x.shape[-1]), columns).reshape(*x.shape[:-1], -1)
    count = kernel.shape[-1]
    terms = (t[..., i * count : (i + 1) * count] for i, t in enumerate(_taps(products, g)))
    return reduce(lax.add, terms)


def _for_each_output(x: Array, g: Geometry) -> Array:
    return jnp.repeat(x, g.kernel[-1] // g.groups, -1)


def _depthwise(x: Array, kernel: Array, g: Geometry) -> Array:
    # Else XLA sees that the middle tap is `x` unpadded, and computes `x` once more for it.
    x = lax.optimization_barrier(_for_each_output(g.padded(x), g))
    terms, count = _taps(x, g), math.prod(g.window[1:])
    if kernel.size <= _MOST_IN_CACHE or count == 1:
        return _weighted_sum(terms, kernel)
    rows = (_weighted_sum(terms[i * count : (i + 1) * count], row) for i, row in enumerate(kernel))
    return reduce(lambda total, row: xla.stored(total) + row, rows)


def _depthwise_kernel(x: Array, y: Array, g: Geometry) -> Array:
    """XLA sums along a leading axis one element at a time, so whole rows are added first."""
    x, y = xla.stored(_for_each_output(x, g)), xla.stored(y)
    starts, inside = patches.locate(x, g)
    y = y.reshape(*y.shape[:-1], *[1] * len(g.window), -1)
    terms = jnp.where(inside[..., None], patches.runs(x, starts, x.shape[-1]), 0) * y
    bands = jnp.split(terms, xla.chunk_size(y.shape[1], _ROWS_AT_ONCE), 1)
    added = xla.stored(reduce(lax.add, bands).reshape(-1, x.shape[-1]))
    return xla.column_sums(added.reshape(-1, math.prod(g.kernel))).reshape(g.kernel)


def _each_group(a: Array, b: Array, g: Geometry, part: Part) -> Array:
    kernel = (*g.kernel[:-1], g.kernel[-1] // g.groups)
    one = replace(g, input=(*g.input[:-1], g.kernel[-2]), kernel=kernel)
    pairs = zip(jnp.split(a, g.groups, -1), jnp.split(b, g.groups, -1))
    return jnp.concatenate([form(*pair, one, part) for pair in pairs], -1)


def _narrow_groups(x: Array, kernel: Array, g: Geometry) -> Array:
    """A sum of depthwise convolutions: one of each group's first channel, one of its second..."""
    x = g.padded(x)
    planes = jnp.moveaxis(x.reshape(*x.shape[:-1], g.groups, -1), -1, 0)
    planes = xla.stored(_for_each_output(planes, g))
    factors = kernel.reshape(-1, *kernel.shape[-2:]).swapaxes(0, 1)
    terms = (t * f for x, own in zip(planes, factors) for t, f in zip(_taps(x, g), own))
    return reduce(jnp.add, terms)
