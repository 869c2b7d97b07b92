"""OpenCV's N-C-H-W container, over immutable arrays."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn import image
from jaxnn.errors import Error


class BlobShape(tuple[int, ...]):
    """A shape: `BlobShape(2, 3)` or `BlobShape([2, 3])`. Without arguments, (1, 1, 1, 1).

    >>> shape = BlobShape(2, 3) + BlobShape(4)
    >>> shape, shape.total(1), shape.xsize(7)
    (BlobShape([2, 3, 4]), 12, 1)
    """

    def __new__(cls, *sizes: Any) -> Self:
        listed = sizes[0] if len(sizes) == 1 and np.ndim(sizes[0]) else sizes or (1, 1, 1, 1)
        return super().__new__(cls, map(operator.index, listed))

    @classmethod
    def all(cls, ndims: int, fill: int = 1) -> Self:
        """`ndims` axes of one size."""
        if ndims < 0:
            raise Error(f"a shape cannot have {ndims} axes")
        return cls([fill] * ndims)

    @classmethod
    def like(cls, array: Any) -> Self:
        """The shape of an array or a blob."""
        return cls(np.shape(array))

    @classmethod
    def empty(cls) -> Self:
        """The shape without axes."""
        return cls([])

    def is_empty(self) -> bool:
        return not self

    def dims(self) -> int:
        """The number of axes."""
        return len(self)

    def canonical_axis(self, axis: int) -> int:
        """The axis counted from the front."""
        if not -len(self) <= axis < len(self):
            raise Error(f"{self} has no axis {axis}")
        return axis % len(self)

    def size(self, axis: int) -> int:
        """The size of an axis, which must exist."""
        return self[self.canonical_axis(axis)]

    def xsize(self, axis: int) -> int:
        """The size of an axis, or 1 if there is no such axis."""
        return self[axis] if -len(self) <= axis < len(self) else 1

    def slice(self, start_axis: int = 0, end_axis: int | None = None) -> "BlobShape":
        """The axes from the start up to, but without, the end."""
        ends = start_axis, len(self) if end_axis is None else end_axis
        start, end = (axis + len(self) if axis < 0 else axis for axis in ends)
        if self and not 0 <= start <= end <= len(self):
            raise Error(f"{self} has no axes from {start_axis} to {end_axis}")
        return BlobShape(self[start:end])

    def total(self, start_axis: int = 0, end_axis: int | None = None) -> int:
        """The number of elements in a `slice`. The empty shape has none."""
        return math.prod(self.slice(start_axis, end_axis)) if self else 0

    def __add__(self, other: Iterable[int]) -> "BlobShape":  # type: ignore[override]
        return BlobShape([*self, *other])

    def __repr__(self) -> str:
        return f"BlobShape({list(self)})"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Blob:
    """An array whose axes 0 to 3 are the images, their channels, rows and columns. A pytree."""

    data: Array

    @classmethod
    def from_images(
        cls,
        images: Iterable[image.Pixels],
        scale: float = 1.0,
        size: Sequence[int] | None = None,
        mean: float | Sequence[float] = 0.0,
        swap_rb: bool = False,
        crop: bool = False,
    ) -> Self:
        """As `cv2.dnn.blobFromImages`: resizes, swaps, subtracts `mean`, and then scales.

        As there, `size` is `(width, height)`, by default the first image's. With `crop`, an image
        keeps its proportions and loses its margins. One number for `mean` serves every channel.
        """
        planes = [x[..., None] if x.ndim == 2 else x for x in images]
        if len({x.shape[2:] for x in planes}) != 1:
            raise Error("needs at least one image, and the same channels in all")
        target = tuple(size)[::-1] if size else planes[0].shape[:2]
        channels = np.arange(planes[0].shape[-1])
        if swap_rb and len(channels) >= 3:
            channels[:3] = 2, 1, 0
        means = np.pad(mean, (0, 4))[: len(channels)] if np.ndim(mean) else mean
        fitted = (_fitted(x, target, crop)[..., channels] for x in planes)
        return cls(jnp.stack([image.normalize(x, means, scale) for x in fitted]))  # type: ignore[arg-type]

    @property
    def shape(self) -> BlobShape:
        return BlobShape(self.data.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    def dims(self) -> int:
        return self.shape.dims()

    def canonical_axis(self, axis: int) -> int:
        return self.shape.canonical_axis(axis)

    def size(self, axis: int) -> int:
        return self.shape.size(axis)

    def xsize(self, axis: int) -> int:
        return self.shape.xsize(axis)

    def total(self, start_axis: int = 0, end_axis: int | None = None) -> int:
        return math.prod(self.shape.slice(start_axis, end_axis))

    def num(self) -> int:
        return self.xsize(0)

    def channels(self) -> int:
        return self.xsize(1)

    def rows(self) -> int:
        return self.xsize(2)

    def cols(self) -> int:
        return self.xsize(3)

    def size2(self) -> tuple[int, int]:
        """The width and the height of a plane."""
        return self.cols(), self.rows()

    def elem_size(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    def equal_shape(self, other: "Blob") -> bool:
        return self.shape == other.shape

    def offset(self, *position: Any) -> int:
        """The flat index of a position, given as numbers or as one sequence. The rest are 0."""
        indices = BlobShape(*position) if position else ()
        if not all(0 <= index < self.xsize(axis) for axis, index in enumerate(indices)):
            raise Error(f"{tuple(indices)} is not within {self.shape}")
        return sum(
            index * self.total(axis + 1) for axis, index in enumerate(indices[: self.dims()])
        )

    def get_plane(self, n: int, cn: int) -> Array:
        """One channel of one image."""
        return self._part(3, n, cn)

    def get_planes(self, n: int) -> Array:
        """All channels of one image."""
        return self._part(4, n)

    def _part(self, least: int, *position: int) -> Array:
        if self.dims() < least:
            raise Error(f"needs at least {least} axes, but has {self.shape}")
        self.offset(*position)  # JAX would clamp an index that is out of range.
        return self.data[position]

    def reshaped(self, shape: Sequence[int]) -> "Blob":
        """The same elements in another shape. As in OpenCV, a size of 0 keeps that axis."""
        sizes = [size or self.size(axis) for axis, size in enumerate(shape)]
        if math.prod(sizes) != self.total() or min(sizes, default=1) < 0:
            raise Error(f"cannot reshape {self.shape} to {tuple(shape)}")
        return Blob(self.data.reshape(sizes))

    def to_numpy(self) -> np.ndarray:
        """A copy on the host."""
        return np.array(self.data)

    def to_jax(self, device: Any = None) -> Array:
        """A copy on a device, by default JAX's."""
        return jnp.array(self.data, device=device)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.data, dtype, copy=copy)


def _fitted(x: image.Pixels, size: Sequence[int], crop: bool) -> image.Pixels:
    if not crop:
        return image.resize(x, size, like="opencv")
    factor = float(max(np.float32(new) / np.float32(old) for old, new in zip(x.shape, size)))
    covering = [round(old * factor) for old in x.shape[:2]]
    return image.center_crop(image.resize(x, covering, like="opencv", factor=factor), size)
