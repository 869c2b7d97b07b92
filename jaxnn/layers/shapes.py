"""Checks of shapes, made before JAX would raise an exception of its own."""

import itertools
import math
from collections.abc import Sequence

from jaxnn.errors import Error

Shape = tuple[int, ...]


def broadcast(*shapes: Sequence[int]) -> Shape:
    """The shape that NumPy's broadcasting gives.

    >>> broadcast((2, 1), (3,))
    (2, 3)
    """
    axes = [{*sizes} - {1} for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(sizes) > 1 for sizes in axes):
        raise Error(f"cannot broadcast {' and '.join(str(tuple(shape)) for shape in shapes)}")
    return tuple(max(sizes, default=1) for sizes in reversed(axes))


def check_broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> None:
    if broadcast(shape, target) != tuple(target):
        raise Error(f"cannot broadcast {tuple(shape)} to {tuple(target)}")


def check_product(a: Shape, b: Shape) -> None:
    """For `matmul`."""
    if not a or not b or a[-1] != b[-2:][0]:
        raise Error(f"cannot multiply {a} by {b}")
    broadcast(a[:-2], b[:-2])


def axis_index(axis: int, rank: int) -> int:
    """The axis counted from the front."""
    if not -rank <= axis < rank:
        raise Error(f"needs an input that has an axis {axis}")
    return axis % rank


def resolved(shape: Sequence[int], count: int) -> Shape:
    """The shape of so many elements, where one size may be -1 for the rest."""
    known = math.prod(size for size in shape if size != -1)
    sizes = tuple(count // max(known, 1) if size == -1 else size for size in shape)
    if math.prod(sizes) != count or min(sizes, default=0) < 0:
        raise Error(f"expects as many elements as shape {tuple(shape)} has")
    return sizes
