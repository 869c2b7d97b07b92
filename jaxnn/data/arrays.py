"""Arrays from other frameworks: their files, and their layouts."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from jaxnn.core import Shape
from jaxnn.errors import Error

SUFFIXES = (".npy", ".npz")


def holds_arrays(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def read_arrays(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    """The array in a `.npy`, or those in a `.npz` by name."""
    try:
        with path.open("rb") as file:
            data = np.load(file, allow_pickle=False)
            return data if isinstance(data, np.ndarray) else dict(data)
    except OSError as error:
        raise Error(f"{path}: {error.strerror or error}") from None
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error):
        raise Error(f"{path}: is not a NumPy file of numbers") from None


def as_numbers(name: object, value: Any) -> np.ndarray:
    try:
        x = np.asarray(value)
    except (RuntimeError, TypeError, ValueError) as error:
        raise Error(f"{name!r} is not an array: {error}") from None
    if not np.can_cast(x.dtype, np.float64, "same_kind"):
        what = x.dtype if x.ndim else type(value).__name__
        raise Error(f"{name!r} must hold real numbers, not {what}")
    return x


def layouts(x: np.ndarray, shape: Shape) -> dict[bool, list[np.ndarray]]:
    """The ways to give an array a shape, by whether the channels move to the other end.

    Axes of length 1, such as a batch's, come and go freely.

    >>> found = layouts(np.zeros((1, 4, 5, 3)), (3, 4, 5))
    >>> len(found[False]), len(found[True])
    (0, 1)
    """
    core, wanted = x.squeeze(), tuple(size for size in shape if size != 1)
    moves = [(-1, 0), (0, -1)][: max(core.ndim - 1, 0)]
    options = {False: [core], True: [np.moveaxis(core, *move) for move in moves]}
    return {
        moved: [y.reshape(shape) for y in ys if y.shape == wanted] for moved, ys in options.items()
    }
