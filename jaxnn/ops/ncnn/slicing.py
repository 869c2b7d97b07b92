"""The types that join, split, crop and pad blobs."""

import itertools
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Literal

import jax.numpy as jnp
from jax import Array

from jaxnn import layers
from jaxnn.core import AxisOp, Role, Shape, Weights, WeightSpec
from jaxnn.errors import Error, require
from jaxnn.ops.ncnn import expressions, mat
from jaxnn.ops.ncnn.declaration import UNSET, Ints, param
from jaxnn.ops.ncnn.reshaping import Movement

Bounds = list[tuple[int, int]]
"""The start and the end along each of the file's axes."""


class Concat(Movement, AxisOp, index=5):
    """Joins blobs along an axis."""

    axis: int = param(0)

    def conform(self, *shapes: Shape) -> Sequence[Shape]:
        names = mat.axes(len(shapes[0]))
        axis = mat.axis_index(self.axis, len(names))
        aligned = [mat.viewed(shape, names) for shape in shapes]
        if len({shape[:axis] + shape[axis + 1 :] for shape in aligned}) > 1:
            raise Error(f"needs shapes that differ in axis {axis} only")
        return aligned

    def __call__(self, weights: Weights, x: Array, *rest: Array) -> Array:
        return jnp.concatenate([x, *rest], self.layout.axis(self.axis, x.ndim))


class Slice(Movement, AxisOp, index=31):
    """Splits an axis into parts of given sizes, where -233 is an equal share, or at `indices`."""

    slices: Ints = param(0, ())
    axis: int = param(1)
    indices: Ints = param(2, ())

    def check(self) -> None:
        if (len(self.indices) + 1 if self.indices else len(self.slices)) < self.num_outputs:
            raise Error(f"has too few slices for {self.num_outputs} outputs")

    def edges(self, size: int) -> list[int]:
        if self.indices:
            inner = self.indices[: self.num_outputs - 1]
            return [0, *(index + size if index < 0 else index for index in inner), size]
        edges = [0]
        for remaining, elements in zip(range(self.num_outputs, 0, -1), self.slices):
            edges.append(
                edges[-1] + ((size - edges[-1]) // remaining if elements == UNSET else elements)
            )
        return edges

    def __call__(self, weights: Weights, x: Array) -> list[Array]:
        shape = self.layout.file_shape(x.shape)
        axis = mat.axis_index(self.axis, x.ndim)
        whole = [(0, size) for size in shape]
        return [
            x[_region(self, shape, [*whole[:axis], part, *whole[axis + 1 :]])]
            for part in itertools.pairwise(self.edges(shape[axis]))
        ]


def _region(op: AxisOp, shape: Shape, bounds: Bounds) -> tuple[slice, ...]:
    if not all(0 <= start < end <= size for (start, end), size in zip(bounds, shape)):
        region = ", ".join(f"{start}:{end}" for start, end in bounds)
        raise Error(f"selects [{region}], which is empty or not within its input")
    return op.layout.arrange([slice(*pair) for pair in bounds])


class _Region(Movement, AxisOp):
    woffset: int = param(0)
    hoffset: int = param(1)
    coffset: int = param(2)
    starts: Ints = param(9, ())
    axes: Ints = param(11, ())
    doffset: int = param(13)

    def named(self, template: str, rank: int) -> list[int]:
        return [getattr(self, template.format(axis)) for axis in mat.axes(rank)]


def _numpy_style(shape: Shape, starts: Ints, ends: Ints, axes: Ints) -> Bounds:
    bounds = [(0, size) for size in shape]
    for axis, start, end in zip(axes or range(len(shape)), starts, ends):
        for index in mat.axis_indices((axis,), len(shape)):
            size = shape[index]
            first = 0 if start == UNSET else start + size if start < 0 else start
            bounds[index] = (first, size if end == UNSET else min(end + size * (end <= 0), size))
    return bounds


class Crop(_Region, index=7):
    """Cuts by offsets and sizes, by NumPy-style ranges or expressions, or to a second input."""

    outw: int = param(3)
    outh: int = param(4)
    outc: int = param(5)
    woffset2: int = param(6)
    hoffset2: int = param(7)
    coffset2: int = param(8)
    ends: Ints = param(10, ())
    outd: int = param(14)
    doffset2: int = param(15)
    starts_expr: str = param(19, "")
    ends_expr: str = param(20, "")
    axes_expr: str = param(21, "")

    @property
    def formulas(self) -> tuple[str, str, str]:
        return self.starts_expr, self.ends_expr, self.axes_expr

    def check(self) -> None:
        for formula in self.formulas:
            expressions.check(formula)

    def bounds(self, shape: Shape, *others: Shape) -> Bounds:
        if self.starts_expr and self.ends_expr:
            sizes = [mat.sizes(each) | {"n": 1} for each in (shape, *others)]
            return _numpy_style(
                shape, *(tuple(expressions.evaluate(f, sizes)) for f in self.formulas)
            )
        if self.starts and self.ends:
            return _numpy_style(shape, self.starts, self.ends, self.axes)
        rank = len(shape)
        firsts = self.named("{}offset", rank)
        if any(self.named("out{}", 4) + self.named("{}offset2", 4)):
            ends = [size - cut for size, cut in zip(shape, self.named("{}offset2", rank))]
            return [
                (first, end if most == UNSET else min(first + most, end))
                for first, end, most in zip(firsts, ends, self.named("out{}", rank))
            ]
        if not others:
            raise Error("has no sizes, and so needs a second input to take them from")
        if self.woffset == UNSET:
            raise Error("reads its region from the values of an input, but XLA needs static shapes")
        reference = mat.sizes(others[0]) | ({} if len(others[0]) == rank else {"c": shape[0]})
        return [(first, first + reference[axis]) for first, axis in zip(firsts, mat.axes(rank))]

    def __call__(self, weights: Weights, x: Array, *others: Array) -> Array:
        shapes = [self.layout.file_shape(each.shape) for each in (x, *others)]
        return x[_region(self, shapes[0], self.bounds(*shapes))]


class CopyTo(_Region, index=99):
    """Overwrites a part of the first input with the second."""

    def conform(self, x: Shape, part: Shape) -> Sequence[Shape]:
        return [x, mat.viewed(part, mat.axes(len(x)))]

    def __call__(self, weights: Weights, x: Array, part: Array) -> Array:
        if x.shape == part.shape:
            return part
        shape, size = map(self.layout.file_shape, (x.shape, part.shape))
        if self.starts:
            firsts = [a for a, _ in _numpy_style(shape, self.starts, (UNSET,) * 4, self.axes)]
        else:
            firsts = self.named("{}offset", x.ndim)
        return x.at[_region(self, shape, [(a, a + n) for a, n in zip(firsts, size)])].set(part)


class Border(IntEnum):
    CONSTANT = 0
    REPLICATE = 1
    REFLECT = 2

    @property
    def mode(self) -> Literal["constant", "edge", "reflect"]:
        return ("constant", "edge", "reflect")[self]


class Padding(Movement, AxisOp, index=43):
    """Pads the last three axes, with one value or with a stored one for each channel."""

    top: int = param(0)
    bottom: int = param(1)
    left: int = param(2)
    right: int = param(3)
    type: Border = param(4)
    value: float = param(5)
    per_channel_pad_data_size: int = param(6)
    front: int = param(7)
    behind: int = param(8)

    def weights(self) -> Iterator[WeightSpec]:
        if self.per_channel_pad_data_size:
            yield WeightSpec("value", (self.per_channel_pad_data_size,), role=Role.CONSTANT)

    def __call__(self, weights: Weights, x: Array) -> Array:
        sides = [
            (0, 0),
            (self.front, self.behind),
            (self.top, self.bottom),
            (self.left, self.right),
        ]
        widths = sides[-x.ndim :]
        value: float | Array = self.value
        if weights and x.ndim > 2:
            channels = self.layout.file_shape(x.shape)[0] + sum(widths[0])
            shape = self.layout.arrange([channels] + [1] * (x.ndim - 1))
            require(0 < channels <= len(weights["value"]), f"has no value for {channels} channels")
            value = weights["value"][:channels].reshape(shape)
        return layers.pad(x, self.layout.arrange(widths), value, self.type.mode)
