"""ncnn's view of a shape: every blob has a w, h, d and c, and those that it lacks are 1."""

from jaxnn.core import Shape
from jaxnn.errors import Error
from jaxnn.layers import shapes

AXES = {1: "w", 2: "hw", 3: "chw", 4: "cdhw"}
"""The axes of a blob of each rank."""


def axes(rank: int) -> str:
    if rank not in AXES:
        raise Error(f"needs blobs of 1 to 4 axes, not {rank}")
    return AXES[rank]


def sizes(shape: Shape) -> dict[str, int]:
    """The size of each of the four axes.

    >>> sizes((2, 3))
    {'c': 1, 'd': 1, 'h': 2, 'w': 3}
    """
    return dict.fromkeys("cdhw", 1) | dict(zip(axes(len(shape)), shape))


def viewed(shape: Shape, names: str, **fixed: int) -> Shape:
    """The shape as seen by a layer that reads the named axes. A keyword fixes an axis's size.

    >>> viewed((2, 3), "chw", c=1)
    (1, 2, 3)
    """
    # A fourth axis that the layer does not read is a batch axis that a user left on.
    if 1 <= len(shape) <= max(len(names), 3):
        size = sizes(shape)
        if all(size[axis] == fixed.get(axis, size[axis] if axis in names else 1) for axis in size):
            return tuple(size[axis] for axis in names)
    raise Error(f"expects shape ({', '.join(str(fixed.get(axis, axis)) for axis in names)})")


def with_channels(shape: Shape, channels: int) -> Shape:
    """Checks the first axis, whatever the rank."""
    names = axes(len(shape))
    return viewed(shape, names, **{names[0]: channels})


def at_least_3d(shape: Shape) -> Shape:
    """For layers that take a vector or a matrix as one channel."""
    return (1,) * (3 - len(shape)) + shape


def axis_index(axis: int, rank: int) -> int:
    """The axis counted from the front. A vector has only one, whatever the file says."""
    return shapes.axis_index(axis, rank) if rank > 1 else 0


def axis_indices(chosen: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """`axis_index` for the layers that pass over an axis that the blob lacks."""
    return tuple(sorted({axis % rank for axis in chosen if rank == 1 or -rank <= axis < rank}))
