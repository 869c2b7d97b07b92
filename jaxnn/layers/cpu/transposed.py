"""A deconvolution, which is also the gradient of a convolution's input."""

import math
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn.layers.cpu import xla
from jaxnn.layers.cpu.primitive import Form
from jaxnn.layers.definitions import Geometry, Part
from jaxnn.layers.padding import pad
from jaxnn.layers.windows import spans


def convolution(y: Array, kernel: Array, g: Geometry, form: Form) -> Array:
    # Going by phases copies the kernel and pads it to the stride, so it needs many positions.
    elements, is_small = math.prod(g.window), math.prod(y.shape[:-1]) <= g.kernel[-1]
    if g.groups == 1 and elements <= 9 and (elements == 1 or is_small or max(g.stride) > 1):
        return _scattered(y, kernel, g)
    return _by_phases(y, kernel, g, form)


def _scattered(y: Array, kernel: Array, g: Geometry) -> Array:
    """One product, of which each tap's part is moved to its place."""
    products = xla.product(y.reshape(-1, y.shape[-1]), kernel.reshape(-1, kernel.shape[-1]).T)
    terms = jnp.split(products.reshape(*y.shape[:-1], -1), math.prod(g.window), -1)

    def placed(term: Array, element: tuple[int, ...]) -> Array:
        firsts = (i * step - before for i, step, (before, _) in zip(element, g.dilation, g.padding))
        axes = zip(firsts, g.input, spans(g.output, g.stride), g.stride)
        widths = [(first, n - first - reach, step - 1) for first, n, reach, step in axes]
        return lax.pad(term, np.zeros((), y.dtype), [(0, 0, 0), *widths, (0, 0, 0)])

    return reduce(lax.add, map(placed, terms, np.ndindex(*g.window)))


def _by_phases(y: Array, kernel: Array, g: Geometry, form: Form) -> Array:
    """An ordinary convolution for each of a stride's phases."""
    rank, inputs = len(g.window), g.kernel[-2]
    kernel = kernel.reshape(*g.window, inputs, g.groups, -1).swapaxes(-1, -3)
    kernel = kernel.reshape(*g.window, -1, g.input[-1])
    zero, dilation = jnp.zeros((), y.dtype), g.dilation
    if math.prod(g.stride) > 1:
        kernel = lax.pad(kernel, zero, [(0, 0, step - 1) for step in (*dilation, 1, 1)])
        dilation = (1,) * rank
    phases = [min(size, step) for size, step in zip(kernel.shape, g.stride)]
    kernel = pad(kernel, [(0, -size % count) for size, count in zip(kernel.shape, phases)])
    window = [size // count for size, count in zip(kernel.shape, phases)]
    kernel = kernel.reshape(*(n for pair in zip(window, phases) for n in pair), *kernel.shape[-2:])
    kernel = jnp.moveaxis(kernel, range(1, 2 * rank, 2), range(rank))
    kernels = jnp.flip(kernel.reshape(-1, *kernel.shape[rank:]), range(1, rank + 1))

    # Only the elements that are wanted are computed: each stands for `stride` of the result.
    firsts = [before // step for (before, _), step in zip(g.padding, g.stride)]
    lasts = [(n + before - 1) // step for n, (before, _), step in zip(g.input, g.padding, g.stride)]
    padding = tuple(
        (span - 1 - first, last + 1 - size)
        for span, first, last, size in zip(spans(window, dilation), firsts, lasts, g.output)
    )
    own = Geometry(g.output, kernels.shape[1:], (1,) * rank, dilation, padding, g.exact)
    if len(kernels) == 1:
        x = form(y, kernels[0], own, Part.OUTPUT)
    else:
        x = jax.vmap(lambda each: form(y, each, own, Part.OUTPUT), out_axes=-2)(kernels)
    x = x.reshape(len(y), *own.output[:-1], *phases, -1)
    x = pad(x, [(0, 0)] * (rank + 1) + [(0, step - n) for step, n in zip(g.stride, phases)])
    x = jnp.moveaxis(x, range(rank + 1, 2 * rank + 1), range(2, 2 * rank + 1, 2))
    x = x.reshape(len(y), *(n * step for n, step in zip(own.output, g.stride)), -1)
    starts = (before % step for (before, _), step in zip(g.padding, g.stride))
    return x[(slice(None), *(slice(start, start + n) for start, n in zip(starts, g.input)))]
