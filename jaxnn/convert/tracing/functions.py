"""Functions of a number that TFLite lacks, as ncnn did before 20260526, in terms of others."""

from collections.abc import Callable

from jaxnn.convert.tracing.activations import activation
from jaxnn.convert.tracing.algebra import apply
from jaxnn.convert.tracing.expressions import Expr

Function = Callable[[Expr], Expr]
_NEAR = 1 / 64
"""Within this of 0 three terms of a series are right to 1e-6, and beyond it a formula to 1e-5."""


def truth(kind: str, x: Expr) -> Expr:
    """A comparison with 0, as 0 or 1."""
    return apply("cast", apply(kind, x, 0), dtype=x.dtype)


def _precise(formula: Function, second: float, third: float) -> Function:
    """Near 0, where a formula loses its digits, `x + second * x**2 + third * x**3` stands in."""

    def function(x: Expr) -> Expr:
        near = activation("clip", x, -_NEAR, _NEAR)
        tail = apply("mul", apply("add", apply("mul", near, third), second), apply("square", near))
        return apply("add", apply("sub", formula(x), formula(near)), apply("add", near, tail))

    return function


def _exponentials(kind: str, x: Expr) -> Expr:
    return apply("mul", apply(kind, apply("exp", x), apply("exp", apply("neg", x))), 0.5)


def _asinh(x: Expr) -> Expr:
    """A large number is taken out of the root, so that its square does not overflow."""
    large = apply("max", size := apply("abs", x), 1)
    a, b = apply("div", size, large), apply("div", 1, large)
    root = apply("sqrt", apply("add", apply("square", a), apply("square", b)))
    y = apply("add", apply("log", large), apply("log", apply("add", a, root)))
    return apply("mul", y, apply("sign", x))


def _acosh(x: Expr) -> Expr:
    root = apply("mul", apply("sqrt", apply("sub", x, 1)), apply("sqrt", apply("add", x, 1)))
    return apply("log", apply("add", x, root))


def _atanh(x: Expr) -> Expr:
    logs = apply("log", apply("add", x, 1)), apply("log", apply("sub", 1, x))
    return apply("mul", apply("sub", *logs), 0.5)


SPELT_OUT: dict[str, Function] = {
    "sign": lambda x: apply("sub", truth("gt", x), truth("lt", x)),
    "log1p": _precise(lambda x: apply("log", apply("add", x, 1)), -1 / 2, 1 / 3),
    "expm1": _precise(lambda x: apply("exp", x), 1 / 2, 1 / 6),
    "sinh": _precise(lambda x: _exponentials("sub", x), 0, 1 / 6),
    "cosh": lambda x: _exponentials("add", x),
    "asinh": _precise(_asinh, 0, -1 / 6),
    "acosh": _acosh,
    "atanh": _precise(_atanh, 0, 1 / 3),
}
