"""Pooling from shifted slices, which XLA runs faster on a CPU than `reduce_window`."""

import itertools
import math
from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn.layers.cpu import xla
from jaxnn.layers.padding import pad
from jaxnn.layers.promotion import standard_promotion
from jaxnn.layers.windows import Sizes, taps

_MOST_AT_ONCE = 25


def reduce_windows(x: Array, combine: Callable[..., Array], window: Sizes, stride: Sizes) -> Array:
    """A large window goes one axis at a time: the last first, so that ties go the same way."""
    pool = _largest if combine is lax.max else _total
    if math.prod(window) <= _MOST_AT_ONCE:
        return pool(x, window, stride)
    for axis in reversed(range(len(window))):
        alone = (tuple(n if i == axis else 1 for i, n in enumerate(s)) for s in (window, stride))
        x = pool(xla.stored(x), *alone)
    return x


def _total(x: Array, window: Sizes, stride: Sizes) -> Array:
    return reduce(lax.add, taps(x, window, stride))


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _largest(x: Array, window: Sizes, stride: Sizes) -> Array:
    """Of equal elements, the first has the derivative, as in `reduce_window`."""
    return reduce(lax.max, taps(x, window, stride))


@_largest.defjvp
@standard_promotion()
def _largest_jvp(
    window: Sizes, stride: Sizes, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    y = _largest(*primals, window, stride)
    chosen = jnp.zeros(y.shape, jnp.int32)
    for element, tap in reversed(list(enumerate(taps(*primals, window, stride)))):
        chosen = jnp.where(tap == y, element, chosen)
    return y, _pick(*tangents, xla.stored(chosen), window, stride)


def _pick(x: Array, chosen: Array, window: Sizes, stride: Sizes) -> Array:
    """The chosen element of each window.

    A strided slice has a slow transpose. So `x` is cut into blocks of one stride, and each window
    is a few neighbouring blocks.
    """
    if max(stride) == 1:
        seen = enumerate(taps(x, window, stride))
        return reduce(lax.add, (jnp.where(chosen == element, tap, 0) for element, tap in seen))
    reach = [-(-size // step) for size, step in zip(window, stride)]
    blocks = [n + extra - 1 for n, extra in zip(chosen.shape, reach)]
    x = pad(x, [(0, n * step - size) for n, step, size in zip(blocks, stride, x.shape)])
    x = x.reshape(*itertools.chain(*zip(blocks, stride)), -1)
    within = tuple(range(1, x.ndim, 2))
    elements = np.arange(np.prod(window), dtype=np.int32).reshape(window)
    elements = np.pad(
        elements, [(0, -n % step) for n, step in zip(window, stride)], constant_values=-1
    )
    terms = []
    for shift in np.ndindex(*reach):
        own = elements[tuple(slice(i * step, (i + 1) * step) for i, step in zip(shift, stride))]
        own = np.expand_dims(own, tuple(range(0, x.ndim, 2)))
        margins = [(i, extra - 1 - i) for i, extra in zip(shift, reach)]
        found = jnp.where(jnp.expand_dims(pad(chosen, margins), within) == own, x, 0).sum(within)
        terms.append(pad(found, [(-before, -after) for before, after in margins]))
    return reduce(lax.add, terms)
