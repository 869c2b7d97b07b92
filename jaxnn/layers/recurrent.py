"""Recurrent layers over a sequence `(steps, in)`.

Each takes its state and returns `(outputs, state)`. The gates lie side by side along the last
axis of `kernel`, `(in, gates * size)`, and of `recurrent`, `(out, gates * size)`. `product`
multiplies by those two.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import sigmoid

from jaxnn.layers.arithmetic import biased, floating
from jaxnn.layers.linear import Product, dense
from jaxnn.layers.shapes import expect, expect_per_channel
from jaxnn.layers.varying import varying_like


def _scan(step: Callable[..., Any], state: Any, drives: Array, used: Any, reverse: bool) -> Any:
    """`used` has the weights that `step` closes over."""
    state = varying_like(jax.tree.map(floating, state), drives, used)
    return lax.scan(step, state, drives, reverse=reverse)[::-1]


def _check(x: Array, hidden: Array, kernel: Any, recurrent: Any, width: int) -> None:
    if isinstance(kernel, tuple):  # It is quantised, and its layer has checked it.
        return
    expect("x", x, "...", "steps", "in")
    expect("kernel", kernel, x.shape[-1], width)
    expect("recurrent", recurrent, jnp.shape(hidden)[-1], width)


def rnn(
    x: Array,
    hidden: Array,
    kernel: Array,
    recurrent: Array,
    bias: Array,
    *,
    reverse: bool = False,
    product: Product = dense,
) -> tuple[Array, Array]:
    """Elman's network, with tanh. It gives the outputs `(steps, size)` and the last state.

    Args:
        x: `(steps, in)`.
        hidden: `(size,)`.
        kernel: `(in, size)`.
        recurrent: `(size, size)`.
        bias: `(size,)`.

    >>> rnn(jnp.ones((5, 3)), jnp.zeros(2), jnp.ones((3, 2)), jnp.eye(2), jnp.zeros(2))[0].shape
    (5, 2)
    """
    _check(x, hidden, kernel, recurrent, size := jnp.shape(hidden)[-1])
    expect_per_channel((size,), bias=bias)

    def step(hidden: Array, drive: Array) -> tuple[Array, Array]:
        hidden = jnp.tanh(drive + product(hidden, recurrent))
        return hidden, hidden

    return _scan(step, hidden, biased(product(x, kernel), bias), recurrent, reverse)


def gru(
    x: Array,
    hidden: Array,
    kernel: Array,
    recurrent: Array,
    bias: Array,
    *,
    reverse: bool = False,
    product: Product = dense,
) -> tuple[Array, Array]:
    """Gates: reset, update, new. It gives the outputs `(steps, size)` and the last state.

    Args:
        x: `(steps, in)`.
        hidden: `(size,)`.
        kernel: `(in, 3 * size)`.
        recurrent: `(size, 3 * size)`.
        bias: `(4 * size,)`. The reset gate multiplies the fourth part.

    >>> weights = jnp.ones((3, 6)), jnp.ones((2, 6)), jnp.ones(8)
    >>> gru(jnp.ones((5, 3)), jnp.zeros(2), *weights)[0].shape
    (5, 2)
    """
    _check(x, hidden, kernel, recurrent, 3 * (size := len(hidden)))
    expect("bias", bias, 4 * size)

    def step(hidden: Array, drive: Array) -> tuple[Array, Array]:
        x_reset, x_update, x_new = jnp.split(drive, 3)
        h_reset, h_update, h_new = jnp.split(product(hidden, recurrent), 3)
        update = sigmoid(x_update + h_update)
        new = jnp.tanh(x_new + sigmoid(x_reset + h_reset) * (h_new + bias[-size:]))
        hidden = (1 - update) * new + update * hidden
        return hidden, hidden

    return _scan(step, hidden, biased(product(x, kernel), bias[:-size]), recurrent, reverse)


def lstm(
    x: Array,
    state: tuple[Array, Array],
    kernel: Array,
    recurrent: Array,
    bias: Array,
    projection: Array | None = None,
    *,
    reverse: bool = False,
    product: Product = dense,
) -> tuple[Array, tuple[Array, Array]]:
    """Gates: input, forget, output, candidate. It gives the outputs `(steps, out)` and the state.

    Args:
        x: `(steps, in)`.
        state: The hidden state `(out,)` and the cell `(size,)`.
        kernel: `(in, 4 * size)`.
        recurrent: `(out, 4 * size)`.
        bias: `(4 * size,)`.
        projection: `(size, out)`. Without it, `out` is `size`.

    >>> state = jnp.zeros(2), jnp.zeros(2)
    >>> lstm(jnp.ones((5, 3)), state, jnp.ones((3, 8)), jnp.ones((2, 8)), jnp.ones(8))[0].shape
    (5, 2)
    """
    _check(x, state[0], kernel, recurrent, 4 * len(state[1]))
    expect_per_channel((4 * len(state[1]),), bias=bias)

    def step(state: tuple[Array, Array], drive: Array) -> tuple[tuple[Array, Array], Array]:
        hidden, cell = state
        admit, keep, emit, candidate = jnp.split(drive + product(hidden, recurrent), 4)
        cell = sigmoid(keep) * cell + sigmoid(admit) * jnp.tanh(candidate)
        hidden = sigmoid(emit) * jnp.tanh(cell)
        if projection is not None:
            hidden = dense(hidden, projection)
        return (hidden, cell), hidden

    return _scan(step, state, biased(product(x, kernel), bias), (recurrent, projection), reverse)
