"""Tables of rules. A pass keeps what it knows of each type of op in one, so that ops stay small."""

from collections.abc import Callable, Mapping
from functools import singledispatch
from typing import Any, TypeVar

Result = TypeVar("Result")


def rules(
    default: Callable[..., Result], table: Mapping[Any, Callable[..., Result]]
) -> Callable[..., Result]:
    """A function of an op, which applies the rule for the nearest of its classes.

    A key is a class, or a union of several.

    >>> describe = rules(lambda _: "other", {int | float: lambda _: "number"})
    >>> describe(True), describe("1")
    ('number', 'other')
    """
    function = singledispatch(default)
    for kind, rule in table.items():
        function.register(kind, rule)
    return function
