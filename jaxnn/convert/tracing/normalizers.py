"""Finds softmax and the normalisations by their values, however they were written."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from jaxnn.convert.tracing.algebra import AFFINE, apply, reduce_axes
from jaxnn.convert.tracing.expressions import (
    MOVES,
    Axes,
    Expr,
    constant,
    evaluate,
    moved,
    sole_sources,
)
from jaxnn.convert.tracing.moves import inverse, reshape, view
from jaxnn.core import Shape

_KINDS = {*MOVES, *AFFINE, "reduce", "max", "square", "sqrt", "rsqrt", "exp", "log", "neg", "pow"}
_TOLERANCE = 1e-6


def find_normalizer(y: Expr) -> Expr | None:
    if y.kind not in ("mul", "div", "sub") or not y.is_float or all(map(_is_plain, y.args)):
        return None
    for x, between in reversed(list(sole_sources(y, _KINDS))):
        reductions = {
            (each.args[0].shape, each["axes"]) for each in between if each.kind == "reduce"
        }
        kinds = {each.kind for each in between}
        if (
            x.size != y.size
            or not x.is_float
            or len(reductions) != 1
            or (y.args[1].is_constant and y.kind == "sub")
        ):
            continue
        ((shape, axes),) = reductions
        if math.prod(shape) != x.size:
            continue
        if "exp" in kinds and len(axes) == 1 and x.shape == shape == y.shape:
            found = _softmax(y, x, axes[0])
        elif kinds & {"sqrt", "rsqrt"} and "exp" not in kinds:
            found = _norm(y, x, between, shape, axes)
        else:
            continue
        if found:
            return found
    return None


def _is_plain(x: Expr) -> bool:
    return x.is_constant or x.kind not in _KINDS


def _sample(x: Expr, spread: float) -> np.ndarray:
    return (np.random.default_rng(0).standard_normal(x.shape) + 0.5) * spread


def _softmax(y: Expr, x: Expr, axis: int) -> Expr | None:
    found = {"softmax", "log_softmax"}
    for spread in (1, 50):
        logits = _sample(x, spread)
        actual, logits = evaluate(y, {x: logits}), logits - logits.max(axis, keepdims=True)
        logits -= np.log(np.exp(logits).sum(axis, keepdims=True))
        expected = {"softmax": np.exp(logits), "log_softmax": logits}
        found = {name for name in found if np.allclose(actual, expected[name], _TOLERANCE, 1e-12)}
    return x.like(found.pop(), x, axis=axis) if found else None


def _norm(y: Expr, x: Expr, between: list[Expr], shape: Shape, axes: Axes) -> Expr | None:
    """`(x - mean) / sqrt(variance + eps)` or `x / sqrt(mean square + eps)`, times a constant."""
    root = next(each for each in between if each.kind in ("sqrt", "rsqrt")).args[0]
    eps = root.args[1].scalar if root.kind == "add" else 0.0
    factors = [a for each in between for a in each.args if a.is_constant and a.scalar is None]
    if eps is None or eps < 0 or len(factors) > 1:
        return None
    # Channels may have been put last before they were split into groups.
    views = (each for each in between if each.kind == "view" and each.args == (x,))
    image = next(
        (v for v in views if any(each.args == (v,) and each.shape == shape for each in between)), x
    )
    back = inverse(image["axes"], x.ndim) if image is not x else tuple(range(x.ndim))
    options = list(
        itertools.product(
            (True, False), _placings(factors[0], y) if factors else [constant(np.float32(1))]
        )
    )
    for spread in (1e3, max(eps**0.5, 1e-6)):
        known = {x: _sample(x, spread)}
        actual, values = evaluate(y, known), evaluate(image, known).reshape(shape)
        for centered, factor in list(options):
            rest = values - values.mean(axes, keepdims=True) if centered else values
            rest = rest / np.sqrt(np.square(rest).mean(axes, keepdims=True) + eps)
            expected = moved("view", rest.reshape(image.shape), y.shape, {"axes": back})
            if not np.allclose(actual, expected * factor["value"], _TOLERANCE, 1e-9):
                options.remove((centered, factor))
    if not options:
        return None
    (centered, factor), source = options[0], image.args[0] if image.kind == "reshape" else image
    norm = source.like("norm", source, groups=shape, axes=axes, eps=eps, centered=centered)
    return apply("mul", reshape(view(reshape(norm, image.shape), back), y.shape), factor)


def _placings(factor: Expr, y: Expr) -> Iterator[Expr]:
    """The ways in which a constant may broadcast against `y`."""
    sizes = [factor.shape[axis] for axis in factor.long_axes]
    for axes in itertools.combinations(y.long_axes, len(sizes)):
        if [y.shape[axis] for axis in axes] == sizes:
            yield reshape(factor, (n if axis in axes else 1 for axis, n in enumerate(y.shape)))


def spelt_out_norm(y: Expr) -> Expr:
    x, axes = reshape(y.args[0], y["groups"]), y["axes"]
    if y["centered"]:
        x = apply("sub", x, reduce_axes("mean", x, axes))
    power = apply("add", reduce_axes("mean", apply("square", x), axes), y["eps"])
    return reshape(apply("mul", x, apply("rsqrt", power)), y.shape)


def spelt_out_log_softmax(y: Expr) -> Expr:
    x = apply("sub", y.args[0], reduce_axes("max", y.args[0], [y["axis"]]))
    return apply("sub", x, apply("log", reduce_axes("sum", apply("exp", x), [y["axis"]])))
