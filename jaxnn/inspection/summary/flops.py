"""Counts the arithmetic of a layer in its jaxpr, so that no type of layer has to declare it."""

import math
from collections.abc import Iterator
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params


def count(jaxpr: Jaxpr) -> int:
    """Two for each multiply-add of the convolutions and matrix products."""
    total = 0
    for equation, repeats in _equations(jaxpr):
        name, params = equation.primitive.name, equation.params
        if name not in ("dot_general", "conv_general_dilated"):
            continue
        x, other, y = (_shape(v) for v in (*equation.invars, *equation.outvars))
        if name == "dot_general":
            (contracted, _), _ = params["dimension_numbers"]
            total += repeats * math.prod(y) * math.prod(x[axis] for axis in contracted)
        else:
            # A transposed convolution puts zeros between its elements, which are no work.
            axes = params["dimension_numbers"]
            spread = max(params["lhs_dilation"]) > 1
            image, (_, channels, *_) = (x, axes.lhs_spec) if spread else (y, axes.out_spec)
            total += repeats * math.prod(image) // image[channels] * math.prod(other)
    return 2 * total


def _shape(variable: Any) -> tuple[int, ...]:
    return variable.aval.shape


def _equations(jaxpr: Jaxpr, repeats: int = 1) -> Iterator[tuple[JaxprEqn, int]]:
    """Every equation, nested or not, and how often it runs."""
    for equation in jaxpr.eqns:
        yield equation, repeats
        steps = equation.params["length"] if equation.primitive.name == "scan" else 1
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner, repeats * steps)
