"""Rearrangements among the channels, and between the channels and space."""

from jax import Array

from jaxnn.errors import require
from jaxnn.layers.shapes import expect


def shuffle_channels(x: Array, groups: int) -> Array:
    """Interleaves equal groups of the last axis of `(..., channels)`.

    >>> shuffle_channels(jnp.arange(6), 2).tolist()
    [0, 3, 1, 4, 2, 5]
    """
    require(x.shape[-1] % groups == 0, f"expects a multiple of {groups} channels, not {x.shape}")
    return x.reshape(*x.shape[:-1], groups, -1).swapaxes(-1, -2).reshape(x.shape)


def depth_to_space(x: Array, factor: int, *, channel_major: bool = True) -> Array:
    """`(h, w, c * factor**2)` to `(h * factor, w * factor, c)`.

    With `channel_major`, as in PyTorch, the elements of one output channel are adjacent in `x`.
    Otherwise, as in TensorFlow, the channels of one output element are.

    >>> depth_to_space(jnp.ones((3, 3, 8)), 2).shape
    (6, 6, 2)
    """
    expect("x", x, "h", "w", "channels")
    height, width, depth = x.shape
    require(depth % factor**2 == 0, f"expects a multiple of {factor**2} channels, not {depth}")
    if channel_major:
        x = shuffle_channels(x, depth // factor**2)
    blocks = x.reshape(height, width, factor, factor, -1)
    return blocks.swapaxes(1, 2).reshape(height * factor, width * factor, -1)


def space_to_depth(x: Array, factor: int, *, channel_major: bool = True) -> Array:
    """`(h, w, c)` to `(h / factor, w / factor, c * factor**2)`, the inverse of `depth_to_space`.

    Rows and columns that fill no block are dropped.

    >>> space_to_depth(jnp.ones((7, 6, 2)), 2).shape
    (3, 3, 8)
    """
    expect("x", x, "h", "w", "channels")
    height, width = x.shape[0] // factor, x.shape[1] // factor
    require(height and width, f"needs an input of at least {factor} x {factor}")
    blocks = x[: height * factor, : width * factor].reshape(height, factor, width, factor, -1)
    y = blocks.swapaxes(1, 2).reshape(height, width, -1)
    return shuffle_channels(y, factor**2) if channel_major else y
