"""Reads a jaxpr into expressions. Calls are inlined, and loops of a known length are unrolled."""

import functools
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from jaxnn.convert.tracing.expressions import FUNCTIONS, Expr, constant, unsupported
from jaxnn.convert.tracing.primitives import RULES, stack, unstack
from jaxnn.core import embedding
from jaxnn.errors import Error, Limit, require

_CALLS = (
    "jit",
    "pjit",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "custom_vmap_call",
    "remat2",
    "checkpoint",
)
_LIBRARIES = {"jax", "flax", "equinox", "jaxnn", "optax"}
_RANDOM = "random numbers: if they are dropout's, call `model.eval()` or pass `deterministic=True`"
Site = tuple[JaxprEqn, ...]


class Interpreter:
    """`names` has the module of each parameter, by the `id` of its array."""

    def __init__(self, names: Mapping[int, str]) -> None:
        self._names = names

    def call(self, function: Any, args: Sequence[Expr], site: Site = ()) -> list[Expr]:
        """`function` is a jaxpr, closed or not."""
        jaxpr: Jaxpr = getattr(function, "jaxpr", function)
        values = dict(zip(jaxpr.invars, args))
        values |= zip(jaxpr.constvars, map(self._constant, getattr(function, "consts", ())))

        def read(x: Any) -> Expr:
            return constant(np.asarray(x.val, x.aval.dtype)) if hasattr(x, "val") else values[x]

        for eqn in jaxpr.eqns:
            xs = list(map(read, eqn.invars))
            try:
                ys = self._equation(eqn, xs, (*site, eqn))
            except Error as error:
                ys = [
                    unsupported(f"{eqn.primitive.name} {error}".strip(), y.aval, *xs)
                    for y in eqn.outvars
                ]
            for variable, y in zip(eqn.outvars, [ys] if isinstance(ys, Expr) else ys):
                y.stamp((*site, eqn))
                values[variable] = y
        return list(map(read, jaxpr.outvars))

    def _constant(self, array: Any) -> Expr:
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            return Expr("key", (), array.shape, np.dtype(np.uint32))
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        return constant(np.asarray(array, dtype), self._names.get(id(array)))

    def _equation(self, eqn: JaxprEqn, xs: list[Expr], site: Site) -> Expr | Sequence[Expr]:
        name, p = eqn.primitive.name, eqn.params
        drawn = [x.params.get("reason") == _RANDOM for x in xs if not x.is_constant]
        if name.startswith(("random_", "threefry", "rng_")) or (drawn and all(drawn)):
            return [unsupported(_RANDOM, y.aval) for y in eqn.outvars]
        if name in _CALLS:
            return self.call(
                next(p[key] for key in ("jaxpr", "call_jaxpr", "call") if key in p), xs, site
            )
        if name in ("scan", "while", "cond"):
            return getattr(self, f"_{name}")(xs, site, **p)
        if eqn.primitive is embedding.PRIMITIVE:
            return _embedded(xs, **p)
        if not eqn.outvars:  # Such as `jax.debug.print`.
            return ()
        is_known = all(x.is_constant for x in xs)
        if name in RULES and (not is_known or name in _ON_HOST):
            try:
                return RULES[name](eqn, *xs)
            except Error:
                if not is_known:
                    raise
        require(is_known, "")
        ys = eqn.primitive.bind(*(x["value"] for x in xs), **p)
        module = next(filter(None, (x["name"] for x in xs)), None)
        return [constant(y, module) for y in (ys if eqn.primitive.multiple_results else [ys])]

    def _scan(
        self, xs: list[Expr], site: Site, *, length: int, reverse: bool, **p: Any
    ) -> list[Expr]:
        Limit.UNROLLED.check(length)
        require(length, "of no steps")
        counts = (
            map(len, p["ft_in"].unpack()) if "ft_in" in p else (p["num_consts"], p["num_carry"])
        )
        start, end, *_ = itertools.accumulate(counts)
        carry, rows, results = xs[start:end], [unstack(x) for x in xs[end:]], {}
        for step in reversed(range(length)) if reverse else range(length):
            ys = self.call(p["jaxpr"], [*xs[:start], *carry, *(row[step] for row in rows)], site)
            carry, results[step] = ys[: len(carry)], ys[len(carry) :]
        return [*carry, *map(stack, zip(*(results[step] for step in range(length))))]

    def _while(self, xs: list[Expr], site: Site, **p: Any) -> list[Expr]:
        start, end = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]
        carry = xs[end:]
        for step in itertools.count():
            Limit.UNROLLED.check(step)
            (goes_on,) = self.call(p["cond_jaxpr"], [*xs[:start], *carry], site)
            require(goes_on.scalar is not None, "loop whose length the input decides")
            if not goes_on.scalar:
                break
            carry = self.call(p["body_jaxpr"], [*xs[start:end], *carry], site)
        return carry

    def _cond(self, xs: list[Expr], site: Site, *, branches: Sequence[Any], **_: Any) -> list[Expr]:
        require(xs[0].scalar is not None, "whose branch the input decides: use `jnp.where`")
        return self.call(branches[xs[0].scalar], xs[1:], site)


_ON_HOST = {*FUNCTIONS, "stop_gradient", "convert_element_type", "reshape", "broadcast_in_dim"}
_ON_HOST |= {"squeeze", "transpose", "rev", "slice", "concatenate", "select_n", "reduce_sum"}
"""Their rules fold constants in NumPy, which saves compiling each."""


def _embedded(xs: list[Expr], *, call: embedding.Call) -> list[Expr]:
    inputs, leaves = xs[: len(call.inputs)], xs[len(call.inputs) :]
    require(all(x.is_constant for x in leaves), "whose weights the input decides")
    weights = jax.tree.unflatten(call.weights, [x["value"] for x in leaves])
    net = Expr("net", tuple(inputs), (), np.dtype(np.float32), {"call": call, "weights": weights})
    return [
        Expr("result", (net,), y.shape, y.dtype, {"blob": name})
        for name, y in zip(call.outputs, call.results)
    ]


def scopes(site: Site) -> Iterator[str]:
    """The named scopes around it, such as those of Linen's modules."""
    stacks = (eqn.source_info.name_stack.stack for eqn in site)
    return (each.name for each in itertools.chain(*stacks) if type(each).__name__ == "Scope")


def source_line(site: Site) -> str:
    """The innermost line of the user's own code, after the scope if there is one."""
    tracebacks: Any = (eqn.source_info.traceback for eqn in reversed(site))
    frames = (frame for each in tracebacks if each for frame in each.frames)
    folders = [
        Path(path)
        for name in _LIBRARIES & sys.modules.keys()
        for path in sys.modules[name].__path__
    ]
    folders.append(Path(functools.__file__))
    own = (
        f
        for f in frames
        if not any(map(Path(f.file_name).is_relative_to, folders))
        and "contextlib" not in f.file_name
    )
    line = next((f"{frame.file_name}:{frame.line_num}" for frame in own), "")
    return ", ".join(filter(None, ["/".join(scopes(site)), line]))
