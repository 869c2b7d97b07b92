"""How a reshape follows a new head."""

from collections.abc import Mapping
from typing import TypeVar

from jaxnn.op import Resizing

Axis = TypeVar("Axis")


def carrier(sizes: Mapping[Axis, int], change: Resizing) -> tuple[Axis, int] | None:
    """The axis that holds a head's outputs, and its new size.

    It is the old size itself, or else its largest factor that scales to a whole number, as when
    255 becomes 3 x 85, or else a multiple.
    """
    old, new = change[-1]
    scalable = {axis: n for axis, n in sizes.items() if n > 0 and n * new % old == 0}
    factors = [axis for axis, n in scalable.items() if old % n == 0]
    multiples = [axis for axis, n in scalable.items() if n % old == 0]
    if not factors + multiples:
        return None
    axis = max(reversed(factors), key=sizes.__getitem__) if factors else multiples[0]
    return axis, sizes[axis] * new // old
