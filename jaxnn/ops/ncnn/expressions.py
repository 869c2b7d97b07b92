"""ncnn's shape expressions, such as `-1,*(0w,2),1c`: lists of sizes in prefix notation.

`0w` is the width of the first input. Brackets and commas only separate the tokens.
"""

import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxnn.errors import Error, Limit

Number = int | np.float32

_SIZE = re.compile(r"(\d)([whdcn])", re.ASCII)
_LITERAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


def _real(function: Callable[..., Any]) -> Callable[..., Number]:
    return lambda *xs: np.float32(function(*map(np.float32, xs)))


def _closed(function: Callable[..., Any]) -> Callable[..., Number]:
    """Integers give an integer, and anything else a float."""

    def apply(*xs: Number) -> Number:
        exact = all(isinstance(x, int) for x in xs)
        return int(np.int32(function(*xs))) if exact else _real(function)(*xs)

    return apply


def _divide(a: Number, b: Number) -> Any:
    # As in C, integer division rounds toward zero.
    return int(a / b) if isinstance(a, int) else np.floor(a / b)


def _remainder(a: Number, b: Number) -> Any:
    return np.fmod(a, b) + (b if a * b < 0 else 0)


_TRANSCENDENTAL = "acos acosh asin asinh atan atanh cos cosh exp log log10 sin sinh sqrt tan tanh"
_UNARY: dict[str, Callable[..., Number]] = {
    **{name: _real(getattr(np, name)) for name in _TRANSCENDENTAL.split()},
    "erf": _real(math.erf),
    "reciprocal": _real(np.reciprocal),
    "rsqrt": _real(lambda x: 1 / np.sqrt(x)),
    "abs": _closed(abs),
    "neg": _closed(operator.neg),
    "sign": _closed(np.sign),
    "square": _closed(lambda x: x * x),
    "trunc": int,
    "ceil": math.ceil,
    "floor": math.floor,
    "round": lambda x: int(float(x) + math.copysign(0.5, x)),
}
_BINARY: dict[str, Callable[..., Number]] = {
    **{name: _real(getattr(np, name)) for name in ("atan2", "fmod", "pow", "logaddexp")},
    "+": _closed(operator.add),
    "-": _closed(operator.sub),
    "*": _closed(operator.mul),
    "//": _closed(_divide),
    "max": _closed(max),
    "min": _closed(min),
    "/": _real(operator.truediv),
    "remainder": _real(_remainder),
    "and": _closed(operator.and_),
    "or": _closed(operator.or_),
    "xor": _closed(operator.xor),
    "lshift": _closed(lambda a, b: a << b % 32),
    "rshift": _closed(lambda a, b: a >> b % 32),
}


def check(expression: str) -> None:
    """Refuses a malformed expression."""
    with np.errstate(over="ignore"):
        _reduce(expression, lambda *_: 1, lambda *_: 1)


def evaluate(expression: str, blobs: Sequence[Mapping[str, int]]) -> list[int]:
    """The sizes that an expression lists, given the size of each axis of each input.

    >>> evaluate("-1,*(0w,2),floor(/(0h,2))", [{"w": 5, "h": 7}])
    [-1, 10, 3]
    """
    try:
        with np.errstate(all="ignore"):
            values = _reduce(expression, lambda i, axis: blobs[i][axis], operator.call)
            return [int(value) for value in values]
    except IndexError:
        raise Error(f"has too few inputs for its expression {expression!r}") from None
    except (ArithmeticError, TypeError, ValueError) as error:
        raise Error(f"cannot evaluate {expression!r} ({error})") from None


def _reduce(
    expression: str, size: Callable[[int, str], int], call: Callable[..., Number]
) -> list[Number]:
    tokens = re.findall(r"[^(),]+", expression)
    Limit.EXPRESSION_TERMS.check(len(tokens))  # And so its depth.
    stack: list[Number] = []
    for token in reversed(tokens):
        if match := _SIZE.fullmatch(token):
            stack.append(size(int(match[1]), match[2]))
        elif match := _LITERAL.match(token):  # Like C's scanf, ncnn ignores what follows a number.
            number = float(match[0])
            stack.append(int(number) if number.is_integer() else np.float32(number))
        elif token in _UNARY and stack:
            stack.append(call(_UNARY[token], stack.pop()))
        elif token in _BINARY and len(stack) > 1:
            stack.append(call(_BINARY[token], stack.pop(), stack.pop()))
        else:
            raise Error(f"has a malformed expression: {expression!r} fails at {token!r}")
    return stack[::-1]
