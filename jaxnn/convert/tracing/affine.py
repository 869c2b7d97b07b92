"""Merges sums and products with constants, such as BatchNorm's three, into one factor and shift."""

from collections.abc import Callable, Mapping

import numpy as np

from jaxnn.convert.tracing import algebra
from jaxnn.convert.tracing.algebra import AFFINE, LOWEST, apply
from jaxnn.convert.tracing.expressions import FUNCTIONS, Expr


def _is_affine(y: Expr) -> bool:
    if (
        y.kind not in AFFINE
        or not y.is_float
        or not y.args[1].is_constant
        or y.args[0].shape != y.shape
    ):
        return False
    value = y.args[1]["value"]
    return bool((abs(value) < -LOWEST).all() and (y.kind != "div" or value.all()))


def merge_affine(y: Expr, uses: Mapping[Expr, int]) -> Expr | None:
    if _is_affine(y) and y.args[0].kind == "view":  # A pattern has put that there.
        return apply(y.kind, *y.args)
    run, x = list[Expr](), y
    while _is_affine(x) and (x is y or uses.get(x) == 1):
        run.append(x)
        x = x.args[0]
    if not run:
        return None
    factor = shift = np.zeros((1,) * y.ndim)
    factor = factor + 1
    for step in reversed(run):
        function, value = FUNCTIONS[step.kind], step.args[1]["value"]
        if step.kind in ("add", "sub") or shift.size > 1 or shift.any():
            shift = function(shift, value)
        factor = function(factor, value) if step.kind in ("mul", "div") else factor
    if max(factor.size, shift.size) > max(step.args[1].size for step in run):
        # Constants along different axes would merge into a larger one.
        return merge_affine(y, {})
    parts = {"factor": np.float32(factor), "shift": np.float32(shift)}
    parts = {
        k: v
        for (k, v), idle in zip(parts.items(), (1, 0))
        if v.size > 1 or abs(v.item() - idle) > 2e-7 * idle
    }
    name = next(filter(None, (step.args[1]["name"] for step in run)), None)
    return y.like("affine", x, name=name, **parts) if parts else x


def find_mean_inside(y: Expr, wanted: Callable[[Expr], bool]) -> Expr | None:
    """A sum over windows, divided by how much of each is not padding."""
    x = y.args[0] if y.kind == "div" and y.args[1].is_constant and y.args[1].size > 1 else y
    if (
        x.kind != "mul"
        or x is y
        or not x.args[1].scalar
        or (pool := x.args[0]).kind != "pool"
        or pool["how"] != "mean"
    ):
        return None
    if not wanted(pool) or not np.allclose(
        x.args[1].scalar * algebra.share_inside(pool), y.args[1]["value"], 1e-6, 0
    ):
        return None
    return pool.like("pool", *pool.args, **pool.params | {"how": "mean_inside"})
