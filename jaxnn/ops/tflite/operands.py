"""What an operator takes: the annotations of its `compute`, and sizes and axes as numbers."""

import inspect
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import cache
from typing import Annotated, Any, get_args

import numpy as np
from jax import Array

from jaxnn.core import Source, Tensor
from jaxnn.errors import Error, require


class Kind(Enum):
    DATA = auto()
    REAL = auto()
    INDEX = auto()
    FREE = auto()


Real = Annotated[Array, Kind.REAL]
"""Floats or quantised numbers. A plain `Array` is data of any type."""
Index = Annotated[Array, Kind.INDEX]
"""Plain integers: positions, sizes or axes."""
Free = Annotated[Array, Kind.FREE]
"""Of any type, whatever those of the other operands are."""


def data_operands(compute: Callable[..., Any], operands: Sequence[Tensor | None]) -> list[Tensor]:
    """Checks each against its annotation. One that is annotated `Any` is the operator's concern."""
    data, function = [], getattr(compute, "__func__", compute)
    expected = _expected(function, function is not compute, len(operands))
    for tensor, (name, kind, is_optional) in zip(operands, expected):
        if kind is None:
            continue
        if not tensor or tensor.source in (Source.STATE, Source.SCRATCH):
            require(is_optional, f"lacks its input `{name}`")
        elif kind is Kind.INDEX:
            is_index = "int" in tensor.dtype and not tensor.quantized
            require(is_index, f"needs plain integers for `{name}`")
        elif kind is not Kind.FREE:
            require(tensor.is_real or kind is Kind.DATA, f"needs real numbers for `{name}`")
            data.append(tensor)
    return data


@cache
def _expected(
    function: Callable[..., Any], is_method: bool, count: int
) -> list[tuple[str, Kind | None, bool]]:
    """The name and the kind of each of so many operands, and whether it may be left out."""
    signature, found = inspect.signature(function), list[Any]()
    try:
        bound = signature.bind(*range(is_method + count)).arguments
    except TypeError:
        raise Error(f"cannot take {count} inputs") from None
    for name, given in bound.items():
        annotation = signature.parameters[name].annotation
        annotation, *optional = get_args(annotation) if _is_optional(annotation) else [annotation]
        plain = None if annotation in (Any, None) else Kind.DATA
        (kind,) = getattr(annotation, "__metadata__", [plain])
        found += [(name, kind, bool(optional))] * (len(given) if isinstance(given, tuple) else 1)
    return found[is_method:]


def _is_optional(annotation: Any) -> bool:
    return type(None) in get_args(annotation)


class DynamicShapeError(Error):
    """A shape depends on values that are not known while JAX traces."""


def static(x: Any) -> np.ndarray:
    if not isinstance(x, np.ndarray):
        raise DynamicShapeError(
            "takes a size or an axis from the data, but XLA needs static shapes"
        )
    return x


def scalar(x: Any) -> int:
    require(static(x).size == 1, f"needs one number for a size or an axis, not {x.size}")
    return int(x.item())


def vector(x: Any, length: int | None = None) -> list[int]:
    wanted = "a list of" if length is None else length
    require(static(x).ndim < 2 and length in (None, x.size), f"needs {wanted} sizes or axes")
    return x.ravel().tolist()


def sizes(x: Any, length: int | None = None) -> list[int]:
    require(min(found := vector(x, length), default=0) >= 0, "has a negative size")
    return found


def pairs(x: Any, count: int) -> list[tuple[int, int]]:
    require(static(x).shape == (count, 2), f"needs a pair of widths for each of {count} axes")
    return [(before, after) for before, after in x.tolist()]
