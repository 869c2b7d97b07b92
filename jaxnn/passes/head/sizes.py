"""Which ops can be a head, and how a change of its size is described."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxnn.core import Op, rules
from jaxnn.errors import require
from jaxnn.ops.ncnn import activation, convolution, linear
from jaxnn.ops.tflite.convolution import CONV_3D, DEPTHWISE_CONV_2D
from jaxnn.ops.tflite.linear import Filter

Resizing = tuple[tuple[int, int], ...]
"""How a new head changes a blob: old and new sizes, the head's first and the blob's own last."""
Changes = Sequence[Resizing]
Followed = tuple[Op, Changes]
STUCK = "has weights whose size cannot follow a new head"


features = rules(
    lambda _: 0,
    {
        activation.Projection: lambda op: op.num_output,
        convolution.Filter: lambda op: op.num_output if op.groups == 1 and not op.dynamic else 0,
        linear.Gemm: lambda op: op.constantN if op.constantB else 0,
        Filter: lambda op: op.ins[1].shape[-1] if 1 in op.stored else 0,
        DEPTHWISE_CONV_2D | CONV_3D: lambda _: 0,
    },
)
"""For an op that can be a head, its number of outputs. Otherwise 0."""


def first(changes: Changes) -> Resizing:
    return next(filter(None, changes))


def carrier(sizes: Mapping[Any, int], change: Resizing) -> tuple[Any, int] | None:
    """The axis that holds a head's outputs, and its new size.

    It is the old size itself, or else its largest factor that scales to a whole number, as when
    255 becomes 3 x 85, or else a multiple.
    """
    old, new = change[-1]
    whole = change[-2:][0]
    if old not in sizes.values() and whole[0] > old and whole[0] in sizes.values():
        old, new = whole  # The parts of a slice have been joined again.
    scalable = {axis: n for axis, n in sizes.items() if n > 0 and n * new % old == 0}
    factors = [axis for axis, n in scalable.items() if old % n == 0]
    multiples = [axis for axis, n in scalable.items() if n % old == 0]
    if not factors + multiples:
        return None
    axis = max(reversed(factors), key=sizes.__getitem__) if factors else multiples[0]
    return axis, sizes[axis] * new // old


def part_of(change: Resizing, start: int, stop: int) -> Resizing:
    """The part that reaches the end grows, as that is where detectors have their classes."""
    old, new = change[-1]
    if start < 0 or stop < old:
        return ()
    require(new > start, f"cannot split the new head's {new} outputs")
    return (old, new), (old - start, new - start)
