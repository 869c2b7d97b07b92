"""JAX's primitives as expressions.

A rule takes the equation and its arguments. An `Error` from it says what cannot be expressed.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxnn.convert.tracing import algebra, moves
from jaxnn.convert.tracing.algebra import apply
from jaxnn.convert.tracing.expressions import FUNCTIONS, Expr, constant, unsupported
from jaxnn.convert.tracing.moves import inverse, reshape, take, view
from jaxnn.core import Shape
from jaxnn.errors import require
from jaxnn.layers.padding import same_padding
from jaxnn.layers.windows import spans

Rule = Callable[..., Expr | Sequence[Expr]]
RULES: dict[str, Rule] = {}


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _shape(eqn: JaxprEqn) -> Shape:
    return eqn.outvars[0].aval.shape  # type: ignore[attr-defined]


def _known(x: Expr, what: str) -> np.ndarray:
    require(x.is_constant, f"with {what} that the input decides")
    return x["value"]


@_rule(*FUNCTIONS.keys() - {"round"})
def _elementwise(eqn: JaxprEqn, *xs: Expr) -> Expr:
    name = eqn.primitive.name
    require(name not in ("and", "or", "not") or xs[0].dtype == bool, "on bits")
    require(name not in ("div", "rem") or xs[0].is_float, "of integers")
    return apply(name, *xs, dtype=eqn.outvars[0].aval.dtype)  # type: ignore[attr-defined]


@_rule("stop_gradient", "copy", "copy_p", "optimization_barrier", "sharding_constraint", "name")
@_rule("device_put", "reshard", "pvary")
def _identity(_: JaxprEqn, *xs: Expr) -> Sequence[Expr]:
    return xs


RULES |= {
    "add_any": lambda _, x, y: apply("add", x, y),
    "xor": lambda _, x, y: apply("ne", x, y) if x.dtype == bool else unsupported("xor on bits", x),
    "exp2": lambda _, x: apply("exp", apply("mul", x, math.log(2))),
    "erfc": lambda _, x: apply("sub", 1, apply("erf", x)),
    "clamp": lambda _, low, x, high: apply("min", apply("max", x, low), high),
    "is_finite": lambda _, x: apply("lt", apply("abs", x), np.inf),
    "squeeze": lambda eqn, x: reshape(x, _shape(eqn)),
    "transpose": lambda eqn, x: view(x, eqn.params["permutation"]),
    "concatenate": lambda eqn, *xs: moves.concatenate(xs, eqn.params["dimension"]),
    "rev": lambda eqn, x: take(x, {a: range(x.shape[a])[::-1] for a in eqn.params["dimensions"]}),
    "tile": lambda eqn, x: take(
        x, {a: np.arange(n) % x.shape[a] for a, n in enumerate(_shape(eqn))}
    ),
}


@_rule("round")
def _round(eqn: JaxprEqn, x: Expr) -> Expr:
    if eqn.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return apply("round", x)
    whole = apply("floor", size := apply("abs", x))
    up = apply("cast", apply("ge", apply("sub", size, whole), 0.5), dtype=x.dtype)
    return apply("mul", apply("add", whole, up), apply("sign", x))


@_rule("integer_pow")
def _integer_pow(eqn: JaxprEqn, x: Expr) -> Expr:
    def power(n: int) -> Expr:
        if n == 1:
            return x
        return apply("mul", power(n - 1), x) if n % 2 else apply("square", power(n // 2))

    if not (n := eqn.params["y"]):
        return constant(np.ones(x.shape, x.dtype))
    return power(n) if n > 0 else apply("div", 1, power(-n))


@_rule("select_n")
def _select(_: JaxprEqn, which: Expr, first: Expr, *others: Expr) -> Expr:
    for index, x in enumerate(others, 1):
        first = apply(
            "select", which if which.dtype == bool else apply("eq", which, index), x, first
        )
    return first


@_rule("convert_element_type")
def _cast(eqn: JaxprEqn, x: Expr) -> Expr:
    dtype = np.dtype(eqn.params["new_dtype"])
    require(
        dtype == np.float32 or dtype.kind in "biu", f"to {dtype}, as the file computes in float32"
    )
    return apply("cast", x, dtype=dtype)


@_rule("reshape")
def _reshape(eqn: JaxprEqn, x: Expr) -> Expr:
    return reshape(view(x, eqn.params["dimensions"] or range(x.ndim)), _shape(eqn))


@_rule("broadcast_in_dim")
def _broadcast(eqn: JaxprEqn, x: Expr) -> Expr:
    axes = inverse(tuple(eqn.params["broadcast_dimensions"]), len(_shape(eqn)))
    return moves.broadcast(view(x, axes), _shape(eqn))


@_rule("slice")
def _slice(eqn: JaxprEqn, x: Expr) -> Expr:
    p = eqn.params
    ranges = map(range, p["start_indices"], p["limit_indices"], p["strides"] or [1] * x.ndim)
    return take(x, dict(enumerate(ranges)))


@_rule("dynamic_slice")
def _dynamic_slice(eqn: JaxprEqn, x: Expr, *starts: Expr) -> Expr:
    for axis, (start, size) in enumerate(zip(starts, _shape(eqn))):
        if not start.is_constant:
            first = apply("min", apply("max", _signed(start), 0), x.shape[axis] - size)
            x = _clamped_take(x, apply("add", first, np.arange(size)), axis)
    firsts = np.clip([each.scalar or 0 for each in starts], 0, np.subtract(x.shape, _shape(eqn)))
    return take(x, dict(enumerate(map(range, firsts, firsts + _shape(eqn)))))


@_rule("split")
def _split(eqn: JaxprEqn, x: Expr) -> Sequence[Expr]:
    edges = itertools.pairwise(np.cumsum([0, *eqn.params["sizes"]]))
    return [take(x, {eqn.params["axis"]: range(*pair)}) for pair in edges]


@_rule("stack")
def _stack(eqn: JaxprEqn, *xs: Expr) -> Expr:
    return stack(xs, eqn.params["axis"])


@_rule("unstack")
def _unstack(eqn: JaxprEqn, x: Expr) -> Sequence[Expr]:
    return unstack(x, eqn.params["axis"])


def stack(xs: Sequence[Expr], axis: int = 0) -> Expr:
    return moves.concatenate([view(x, (*range(axis), -1, *range(axis, x.ndim))) for x in xs], axis)


def unstack(x: Expr, axis: int = 0) -> list[Expr]:
    others = [a for a in range(x.ndim) if a != axis]
    return [view(take(x, {axis: [index]}), others) for index in range(x.shape[axis])]


@_rule("pad")
def _pad(eqn: JaxprEqn, x: Expr, value: Expr) -> Expr:
    filler = _known(value, "a value").item()
    for axis, (_, _, gap) in enumerate(eqn.params["padding_config"]):
        if gap:
            places, rest = np.divmod(np.arange((x.shape[axis] - 1) * (gap + 1) + 1), gap + 1)
            longer = moves.pad(x, [(0, int(a == axis)) for a in range(x.ndim)], filler)
            x = take(longer, {axis: np.where(rest, x.shape[axis], places)})
    return moves.pad(x, [widths[:2] for widths in eqn.params["padding_config"]], filler)


def _signed(ids: Expr) -> Expr:
    return apply("cast", ids, dtype=np.int32)


def _clamped_take(x: Expr, ids: Expr, axis: int) -> Expr:
    """As XLA reads beyond the ends, where LiteRT would fail."""
    ids = apply("min", apply("max", _signed(ids), 0), x.shape[axis] - 1)
    shape = *x.shape[:axis], *ids.shape, *x.shape[axis + 1 :]
    return x.like("gather", x, ids, shape=shape, axis=axis)


def _filled(y: Expr, is_inside: Expr, value: Any) -> Expr:
    if value is None or not np.isnan(value):
        require(value is not None, "beyond the ends of its input, without a `fill_value`")
        return apply("select", is_inside, y, constant(np.asarray(value, y.dtype)))
    require(not is_inside.is_constant, "beyond the ends of its input")
    # The root of -1, since a file should not store NaN, and ncnn could not select it.
    nan = apply("sqrt", apply("sub", apply("cast", is_inside, dtype=y.dtype), 1))
    return y.like("filled", y, is_inside, nan)


@_rule("gather")
def _gather(eqn: JaxprEqn, x: Expr, indices: Expr) -> Expr:
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    (axis, *others), rank = numbers.start_index_map or (0, 0), indices.ndim - 1
    is_take = (
        not others
        and numbers.collapsed_slice_dims == (axis,)
        and sizes == (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        and numbers.offset_dims == (*range(axis), *range(axis + rank, x.ndim + rank - 1))
    )
    if not indices.is_constant:
        require(is_take, "other than along one axis, at places that the input decides")
        ids = reshape(indices, indices.shape[:-1])
        y = _clamped_take(x, ids, axis)
        if eqn.params["mode"] is not lax.GatherScatterMode.FILL_OR_DROP:
            return y
        ids = view(_signed(ids), (*[-1] * axis, *range(rank), *[-1] * (x.ndim - axis - 1)))
        is_inside = apply("and", apply("ge", ids, 0), apply("lt", ids, x.shape[axis]))
        return _filled(y, is_inside, eqn.params["fill_value"])
    if (
        is_take
        and ((places := indices["value"].ravel()) >= 0).all()
        and (places < x.shape[axis]).all()
    ):
        return reshape(take(x, {axis: places}), _shape(eqn))
    places = np.asarray(
        eqn.primitive.bind(moves.positions(x), indices["value"], **eqn.params | {"fill_value": -1})
    )
    y = moves.gather(x, places.clip(0))
    return y if places.min() >= 0 else _filled(y, constant(places >= 0), eqn.params["fill_value"])


@_rule("scatter", "dynamic_update_slice")
def _update(eqn: JaxprEqn, x: Expr, *rest: Expr) -> Expr:
    update = rest[-1 if eqn.primitive.name == "scatter" else 0]
    operands = (
        moves.positions(update) if each is update else _known(each, "places") for each in rest
    )
    places = np.asarray(eqn.primitive.bind(np.full(x.shape, -1, np.int32), *operands, **eqn.params))
    if not (found := np.argwhere(places >= 0)).size:
        return update if not x.ndim else x
    box = [slice(low, high + 1) for low, high in zip(found.min(0), found.max(0))]
    if (inside := places[tuple(box)]).min() < 0:
        return apply("select", constant(places >= 0), moves.gather(update, places.clip(0)), x)
    y = moves.gather(update, inside)
    for axis in reversed(range(x.ndim)):  # The box is joined with what lies around it.
        near, whole = {a: range(x.shape[a])[box[a]] for a in range(axis)}, range(x.shape[axis])
        before, after = (
            take(x, near | {axis: part})
            for part in (whole[: box[axis].start], whole[box[axis].stop :])
        )
        y = moves.concatenate([before, y, after], axis)
    return y


@_rule("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or")
def _reduce(eqn: JaxprEqn, x: Expr) -> Expr:
    how = eqn.primitive.name.removeprefix("reduce_")
    how, numbers = (
        {"and": "min", "or": "max"}.get(how, how),
        apply("cast", x, dtype=np.float32) if x.dtype == bool else x,
    )
    y = reshape(algebra.reduce_axes(how, numbers, eqn.params["axes"]), _shape(eqn))
    return y if numbers is x else apply("gt", y, 0)


@_rule("argmax", "argmin")
def _argmax(eqn: JaxprEqn, x: Expr) -> Expr:
    params = {"how": eqn.primitive.name, "axis": eqn.params["axes"][0]}
    return Expr("argmax", (x,), _shape(eqn), np.dtype(np.int32), params)


@_rule("cumsum")
def _cumsum(eqn: JaxprEqn, x: Expr) -> Expr:
    axis = eqn.params["axis"]
    order = {axis: range(x.shape[axis])[::-1]} if eqn.params["reverse"] else {}
    return take(x.like("cumsum", take(x, order), axis=axis), order) if x.shape[axis] > 1 else x


@_rule("dot_general")
def _dot(eqn: JaxprEqn, a: Expr, b: Expr) -> Expr:
    require(a.is_float and b.is_float, "of integers")
    summed, batch = eqn.params["dimension_numbers"]
    free = [
        [axis for axis in range(x.ndim) if axis not in (*summed[i], *batch[i])]
        for i, x in enumerate((a, b))
    ]

    def grouped(x: Expr, *groups: Sequence[int]) -> Expr:
        sizes = (math.prod(x.shape[axis] for axis in group) for group in groups)
        return reshape(view(x, itertools.chain(*groups)), sizes)

    if all(a.shape[axis] == 1 for axis in batch[0]) and (a.is_constant or b.is_constant):
        i, j = (1, 0) if a.is_constant else (0, 1)  # The data, and the kernel.
        x, kernel = (a, b)[i], (a, b)[j]
        rows = grouped(x, *([axis] for axis in free[i]), summed[i])
        y = algebra.dense(rows, grouped(kernel, summed[j], free[j]), rows.ndim - 1)
        y = view(y, (y.ndim - 1, *range(y.ndim - 1))) if a.is_constant else y
        return reshape(y, _shape(eqn))
    left, right = grouped(a, batch[0], free[0], summed[0]), grouped(b, batch[1], summed[1], free[1])
    return reshape(
        apply("mul", left, right) if left.shape[2] == 1 else algebra.matmul(left, right),
        _shape(eqn),
    )


@_rule("conv_general_dilated")
def _convolution(eqn: JaxprEqn, x: Expr, kernel: Expr) -> Expr:
    p = eqn.params
    _known(kernel, "a kernel")
    require(x.is_float and p["batch_group_count"] == 1, "of integers, or in groups of samples")
    (n, c, *spatial), (out, into, *window), result = p["dimension_numbers"]
    x, kernel = view(x, (n, *spatial, c)), view(kernel, (*window, into, out))
    if set(p["lhs_dilation"]) == {1}:
        y = algebra.convolution(x, kernel, p["window_strides"], p["rhs_dilation"], p["padding"])
    else:
        flipped = take(
            kernel, {axis: range(size)[::-1] for axis, size in enumerate(kernel.shape[:-2])}
        )
        sides = zip(spans(kernel.shape[:-2], p["rhs_dilation"]), p["padding"])
        crop = [(span - 1 - before, span - 1 - after) for span, (before, after) in sides]
        y = algebra.deconvolution(x, flipped, p["lhs_dilation"], p["rhs_dilation"], crop)
        y = take(y, {a: range(0, y.shape[a], s) for a, s in enumerate(p["window_strides"], 1)})
    return view(y, inverse((result[0], *result[2:], result[1]), y.ndim))


@_rule("reduce_window_sum", "reduce_window_max", "reduce_window_min")
def _pool(eqn: JaxprEqn, x: Expr) -> Expr:
    p, how = eqn.params, eqn.primitive.name.removeprefix("reduce_window_")
    require(
        x.is_float and {*p["base_dilation"], *p["window_dilation"]} == {1},
        "of integers, or with a dilation",
    )
    geometry = list(zip(p["window_dimensions"], p["window_strides"], p["padding"]))
    if not (spatial := [axis for axis, each in enumerate(geometry) if each != (1, 1, (0, 0))]):
        return x
    if x.ndim > 2 and not {0, x.ndim - 1}.intersection(spatial):
        spatial = list(range(1, x.ndim - 1))
    elif x.ndim == 3 and spatial == [0]:  # One image, and a window of one column.
        spatial = [0, 1]
    window, stride, padding = zip(*(geometry[axis] for axis in spatial))

    def pooled(how: str, x: Expr) -> Expr:
        return algebra.on_images(
            x, spatial, lambda x: algebra.pool(how, x, window, stride, padding)
        )

    if how == "sum":
        return apply("mul", pooled("mean", x), math.prod(window))
    return pooled("max", x) if how == "max" else apply("neg", pooled("max", apply("neg", x)))


def _same_convolution(_: JaxprEqn, x: Expr, kernel: Expr, stride: Shape, dilation: Shape) -> Expr:
    _known(kernel, "a kernel")
    padding = list(map(same_padding, x.shape[1:], spans(kernel.shape[:-2], dilation), stride))
    y = algebra.convolution(x, kernel, stride, dilation, padding)
    # Any padding before it stays apart, since the rule only tells its own.
    return y.like("convolution", x, **y.params | {"padding": padding, "same": True})


def _lstm(_: JaxprEqn, x: Expr, *gates: Expr, clip: float, time_major: bool) -> Expr:
    weights = {
        key: np.hstack([_known(gate, "weights") for gate in gates[start : start + 4]])
        for key, start in [("weight", 0), ("recurrent", 4), ("bias", 8)]
    }
    batch, size = int(time_major), len(weights["recurrent"])
    params = {"weights": weights, "clip": clip, "name": gates[0]["name"]}
    ys = [row.like("lstm", row, shape=(row.shape[0], size), **params) for row in unstack(x, batch)]
    return stack(ys, batch)


_NAMED_CALLS: dict[str, Rule] = {
    "finite": lambda _, x: x,  # Other runtimes let a result overflow.
    "same_convolution": _same_convolution,
    "resample": lambda eqn, x, **params: x.like("resample", x, shape=_shape(eqn), **params),
    "lstm": _lstm,
}


@_rule("named_call")
def _named_call(eqn: JaxprEqn, *xs: Expr) -> Expr | Sequence[Expr]:
    call = eqn.params["call"]
    return _NAMED_CALLS[call.name](eqn, *xs, **call.params)
