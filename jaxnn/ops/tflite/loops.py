"""A `while` loop in the best form that its condition allows.

One whose count is known while JAX traces is a `scan`, which has gradients. If its shapes depend on
the iteration, as where TensorFlow's lists were lowered to slices, it is unrolled. Any other is a
`while_loop`. A value is known if it is a NumPy array.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn.errors import Error, Limit
from jaxnn.layers.varying import varying_like
from jaxnn.ops.tflite.operands import DynamicShapeError, static

Function = Callable[[Sequence[Any]], Sequence[Any]]
Condition = Callable[[Sequence[Any]], Any]


class Loop(NamedTuple):
    cond: Condition
    body: Function


def as_arrays(function: Function, xs: Sequence[Any]) -> list[Array]:
    return [jnp.asarray(y) for y in function(xs)]


def loop(real: Loop, counting: Loop, xs: list[Any]) -> Sequence[Any]:
    """`counting` is the same loop with no traced weights, and is right for the known values."""
    cond, body = real
    known, constant = _known_throughout(body, xs)
    moving = [i for i in range(len(xs)) if i not in constant]

    def advance(carry: Sequence[Array]) -> list[Array]:
        ys = body(_merged(xs, moving, carry))
        if any(ys[i].shape != xs[i].shape for i in moving):
            raise DynamicShapeError("changes a shape in each iteration, but XLA needs static ones")
        return [jnp.asarray(ys[i], x.dtype) for i, x in zip(moving, carry)]

    def start() -> list[Array]:
        carry = [jnp.asarray(xs[i]) for i in moving]
        return varying_like(carry, jax.eval_shape(advance, carry))

    if not _probe(lambda xs: [cond(xs)], xs, known)[0]:
        ends = lax.while_loop(lambda carry: cond(_merged(xs, moving, carry)), advance, start())
        return _merged(xs, moving, ends)
    count = None
    with suppress(Error):  # If it is not the shapes that are at fault, unrolling raises it again.
        carry = start()
        count = _count(*counting, xs, known, constant)
    if count is None:
        return _unrolled(cond, body, xs)
    if count > Limit.ITERATIONS.most:
        raise Error(f"does not end within the limit of {Limit.ITERATIONS.most:,} iterations")
    return _merged(xs, moving, lax.scan(lambda c, _: (advance(c), None), carry, length=count)[0])


def _merged(xs: Sequence[Any], places: Sequence[int], values: Sequence[Any]) -> list[Any]:
    new = dict(zip(places, values))
    return [new.get(i, x) for i, x in enumerate(xs)]


def is_known(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic)


def _probe(function: Function, xs: Sequence[Any], known: set[int]) -> list[tuple[Any, ...]]:
    """Traces with only some inputs known. Each result is `(value,)` if it is known, or `()`."""
    hidden, found = [i for i in range(len(xs)) if i not in known], list[Any]()

    def run(tracers: Sequence[Any]) -> None:
        found.extend((y,) if is_known(y) else () for y in function(_merged(xs, hidden, tracers)))

    jax.eval_shape(run, [xs[i] for i in hidden])
    return found


def _known_throughout(body: Function, xs: Sequence[Any]) -> tuple[set[int], set[int]]:
    """The places of the values that stay known, and of those among them that are only passed on."""
    known = {i for i, x in enumerate(xs) if is_known(x)}
    while True:
        ys = _probe(body, xs, known)
        if all(ys[i] for i in known):
            return known, {i for i in known if ys[i][0] is xs[i]}
        known = {i for i in known if ys[i]}


def _count(
    cond: Condition, body: Function, xs: Sequence[Any], known: set[int], constant: set[int]
) -> int:
    """Runs the loop on its known values alone. XLA drops what computes the others."""
    counters = sorted(known - constant)

    def filled(carry: Sequence[Any]) -> list[Any]:
        blanks = [x if i in known else jnp.zeros(x.shape, x.dtype) for i, x in enumerate(xs)]
        return _merged(blanks, counters, carry)

    def advance(carry: Sequence[Any]) -> list[Any]:
        ys = body(filled(carry))
        return [jnp.asarray(ys[i], x.dtype) for i, x in zip(counters, carry)]

    def run() -> Any:
        return lax.while_loop(
            lambda state: cond(filled(state[1])) & (state[0] <= Limit.ITERATIONS.most),
            lambda state: (state[0] + 1, advance(state[1])),
            (0, [jnp.asarray(xs[i]) for i in counters]),
        )[0]

    return int(jax.jit(run).lower().compile()())  # At once, even while the caller is traced.


def _unrolled(cond: Condition, body: Function, xs: Sequence[Any]) -> Sequence[Any]:
    count = 0
    while static(np.asarray(going) if is_known(going := cond(xs)) else going):
        Limit.UNROLLED.check(count := count + 1)
        xs = body(xs)
    return xs
