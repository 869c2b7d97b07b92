"""Checks of shapes, made before JAX would raise an exception of its own."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxnn.errors import Error

Shape = tuple[int, ...]


def expect(name: str, x: Any, *sizes: int | str) -> None:
    """Checks an argument's shape. A word stands for any size, and a leading "..." for any axes.

    >>> expect("kernel", np.zeros((3, 4)), 5, "out")
    Traceback (most recent call last):
    jaxnn.errors.Error: expects `kernel` of shape (5, out), but got (3, 4)
    """
    shape, is_open = np.shape(x), sizes[:1] == ("...",)
    pairs = zip(reversed(sizes), reversed(shape))
    has_rank = len(shape) >= len(sizes) - 1 if is_open else len(shape) == len(sizes)
    if not has_rank or any(not isinstance(a, str) and a != b for a, b in pairs):
        wanted = ", ".join(map(str, sizes)) + "," * (len(sizes) == 1)
        raise Error(f"expects `{name}` of shape ({wanted}), but got {shape}")


def expect_per_channel(shape: Shape, **arrays: Any) -> None:
    """For factors and biases, which may be None or anything that broadcasts against `shape`."""
    for name, x in arrays.items():
        if any(1 not in (a, b) and a != b for a, b in zip(np.shape(x)[::-1], shape[::-1])):
            raise Error(f"expects `{name}` of shape {shape[-1:]}, but got {np.shape(x)}")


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
