"""LSTMs, and what all operators with variable tensors share.

Such an operand is None in a plain call, which starts from zero. The operator gives the next value
of each after its own outputs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn.core import Source
from jaxnn.core.named_calls import named_call
from jaxnn.errors import Error, require
from jaxnn.layers.integer import fixed_point as fixed
from jaxnn.layers.integer.sums import Sum
from jaxnn.layers.linear import matmul
from jaxnn.layers.normalization import layer_norm
from jaxnn.layers.varying import varying_like
from jaxnn.ops.tflite.declaration import BOUNDS, Activation, Operator
from jaxnn.ops.tflite.linear import hybrid_matmul, integer_product

_GATES = ("input", "forget", "cell", "output")
KERNEL, RECURRENT, BIAS, _NORM = 1, 5, 12, 20
"""Where the operands of each kind begin, with one for each gate."""
_PEEPHOLES = {0: 9, 1: 10, 3: 11}
PROJECTION, _PROJECTION_BIAS, _HIDDEN, _CELL = 16, 17, 18, 19
_PLAIN = 0, *(first + gate for first in (KERNEL, RECURRENT, BIAS) for gate in (0, 1, 3, 2))
"""The operands of an LSTM without extras, with the gates in the order of `layers.lstm`."""


def activate(activation: int, x: Array) -> Array:
    if activation == Activation.TANH:
        return jnp.tanh(x)
    return jnp.clip(x, *BOUNDS[Activation(activation)]) if activation in BOUNDS else x


def held(x: Array, bits: int) -> Array:
    return jnp.clip(x, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _tabulated(function: Callable[[Array, int], Array], whole: int) -> Array:
    """A table for all of int16, since the fixed-point steps would compile slowly in a loop."""
    with jax.ensure_compile_time_eval():
        return function(jnp.arange(-(2**15), 2**15, dtype=jnp.int32), whole)


def starting(state: Array | None, shape: tuple[int, int], x: Array) -> Array:
    require(state is None or state.size == math.prod(shape), "has a state of another batch size")
    return jnp.zeros(shape, x.dtype) if state is None else state.reshape(shape)


def over_time(
    step: Callable[..., Any],
    x: Array,
    time_major: bool,
    sizes: Sequence[int],
    states: Sequence[Any],
    others: Any,
) -> tuple[Array, ...]:
    """The first state after each step, and then every state at the end."""
    x = x if time_major else x.swapaxes(0, 1)
    start = tuple(starting(state, (x.shape[1], n), x) for state, n in zip(states, sizes))
    end, y = lax.scan(
        lambda state, x: (new := step(x, *state), new[0]), varying_like(start, others), x
    )
    return y if time_major else y.swapaxes(0, 1), *end


class Recurrent(Operator, abstract=True):
    fused_activation_function: int = Activation.NONE
    asymmetric_quantize_inputs: bool = False


class UNIDIRECTIONAL_SEQUENCE_LSTM(Recurrent):
    trained: ClassVar = {
        **{KERNEL + i: f"{gate}_weight" for i, gate in enumerate(_GATES)},
        **{RECURRENT + i: f"{gate}_recurrent" for i, gate in enumerate(_GATES)},
        **{BIAS + i: f"{gate}_bias" for i, gate in enumerate(_GATES)},
        **{_NORM + i: f"{gate}_scale" for i, gate in enumerate(_GATES)},
        **{index: f"{_GATES[i]}_peephole" for i, index in _PEEPHOLES.items()},
        PROJECTION: "projection",
        _PROJECTION_BIAS: "projection_bias",
    }
    kernel_axes: ClassVar = dict.fromkeys([*range(KERNEL, RECURRENT + 4), PROJECTION], (1, 0))

    cell_clip: float = 0.0
    proj_clip: float = 0.0
    time_major: bool = False

    def check(self) -> None:
        super().check()
        needed = [
            0,
            _HIDDEN,
            _CELL,
            *(first + i for first in (KERNEL, RECURRENT, BIAS) for i in (1, 2, 3)),
        ]
        if not all(map(self.operand, needed)):
            raise Error("lacks some of its weights")
        if self.is_integer and (
            self.operand(_NORM + 1) or self.out.bits > 8 or len(self.intermediates) < 5
        ):
            raise Error("runs on integers only with 8-bit inputs and without layer normalisation")
        present = [t for t in (*self.operands, self.out) if t]
        require(all(t.is_real for t in present), "needs real numbers")
        weights = [t for i, t in enumerate(self.operands) if t and i not in (_HIDDEN, _CELL)]
        require(all(t.source is not Source.STATE for t in weights), "has a variable for a weight")
        for group in ((KERNEL, RECURRENT, BIAS), (_NORM + 1, _NORM + 2, _NORM + 3)):
            require(len({not self.operand(index) for index in group}) == 1, "lacks some weights")
        if self.is_integer:
            require(
                all(len(t.scales) == 1 for t in [*present, self.intermediates[4]]),
                "needs one scale for each operand",
            )
            wide = (self.operand(i) for i in [*range(BIAS, BIAS + 4), _PROJECTION_BIAS])
            require(all(t.bits > 16 for t in wide if t), "needs biases of 32 bits")

    def check_shapes(self, *operands: Any) -> None:
        require(operands[0].ndim == 3, "expects a batch of sequences")
        inputs, (hidden, cells) = operands[0].shape[-1], operands[RECURRENT + 1].shape
        shapes = {
            **dict.fromkeys(range(KERNEL, RECURRENT), (inputs, cells)),
            **dict.fromkeys(range(RECURRENT, RECURRENT + 4), (hidden, cells)),
            **dict.fromkeys(
                [*range(RECURRENT + 4, PROJECTION), *range(_NORM, _NORM + 4)], (cells,)
            ),
            PROJECTION: (cells, hidden),
            _PROJECTION_BIAS: (hidden,),
        }
        given = {index: w.shape for index, w in enumerate(operands) if w is not None}
        fits = all(given.get(index, shape) == shape for index, shape in shapes.items())
        require(
            fits and (PROJECTION in given or hidden == cells),
            "has weights that do not fit its input",
        )

    def _over_time(self, step: Callable[..., Any], operands: Sequence[Any]) -> tuple[Array, ...]:
        sizes, states = operands[RECURRENT + 1].shape, operands[_HIDDEN : _CELL + 1]
        return over_time(step, operands[0], self.time_major, sizes, states, operands)

    def compute(self, *operands: Any) -> tuple[Array, ...]:
        given = {index for index, x in enumerate(operands) if x is not None}
        is_plain = given == set(_PLAIN) and self.fused_activation_function == Activation.TANH
        if not is_plain or operands[0].ndim != 3:
            return self._steps(*operands)

        def outputs(*arrays: Array) -> Array:
            return self._steps(*map(dict(zip(_PLAIN, arrays)).get, range(len(operands))))[0]

        options = {"clip": self.cell_clip, "time_major": self.time_major}
        return (named_call("lstm", outputs, *(operands[index] for index in _PLAIN), **options),)

    def _steps(self, *operands: Any) -> tuple[Array, ...]:
        w = dict(item for item in enumerate(operands) if item[1] is not None)

        def project(x: Array, index: int) -> Array:
            return hybrid_matmul(self, index, x, w[index])

        def step(x: Array, hidden: Array, cell: Array) -> tuple[Array, Array]:
            def gate(i: int, cell: Array) -> Array:
                y = project(x, KERNEL + i) + project(hidden, RECURRENT + i)
                y += cell * w[_PEEPHOLES[i]] if _PEEPHOLES.get(i) in w else 0
                y = (layer_norm(y, -1, 1e-8) * w[_NORM + i] if _NORM + i in w else y) + w[BIAS + i]
                return activate(self.fused_activation_function, y) if i == 2 else jax.nn.sigmoid(y)

            keep = gate(1, cell)
            cell = keep * cell + (gate(0, cell) if KERNEL in w else 1 - keep) * gate(2, cell)
            cell = jnp.clip(cell, -self.cell_clip, self.cell_clip) if self.cell_clip > 0 else cell
            y = gate(3, cell) * activate(self.fused_activation_function, cell)
            if PROJECTION in w:
                y = project(y, PROJECTION) + w.get(_PROJECTION_BIAS, 0)
                y = jnp.clip(y, -self.proj_clip, self.proj_clip) if self.proj_clip > 0 else y
            return y, cell

        return self._over_time(step, operands)

    def integers(self, *operands: Any) -> tuple[Array, ...]:
        w = dict(item for item in enumerate(operands) if item[1] is not None)
        t, gated, state = self.ins, self.intermediates[4], self.ins[_HIDDEN]
        exponent, per_gate_unit = round(math.log2(t[_CELL].scale)), np.float32(2**12)

        def project(x: Array, of: Any, index: int, bias: Sum | None, gain: Any) -> Array:
            total = integer_product(matmul, x, w[index], (of, t[index]), x.shape[-1])
            return fixed.rescale(total.plus(bias).low, t[index].scale * of.scale * gain)

        def step(x: Array, hidden: Array, cell: Array) -> tuple[Array, Array]:
            def gate(i: int, cell: Array) -> Array:
                y = held(project(x, t[0], KERNEL + i, w[BIAS + i], per_gate_unit), 16)
                y = held(y + project(hidden, state, RECURRENT + i, None, per_gate_unit), 16)
                if (index := _PEEPHOLES.get(i)) in w:
                    gain = t[index].scale * per_gate_unit * np.float32(2.0**exponent)
                    y = held(y + fixed.rescale(cell * w[index], gain), 16)
                return _tabulated(fixed.tanh16 if i == 2 else fixed.logistic16, 3)[y + 2**15]

            keep = gate(1, cell)
            new = (gate(0, cell) if KERNEL in w else 2**15 - 1 - keep) * gate(2, cell)
            cell = held(
                fixed.shift_right(keep * cell, 15) + fixed.shift_right(new, 30 + exponent), 16
            )
            if limit := int(min(self.cell_clip / t[_CELL].scale, 2**15 - 1)):
                cell = jnp.clip(cell, -limit, limit)
            y = gate(3, cell) * _tabulated(fixed.tanh16, 15 + exponent)[cell + 2**15]
            y = jnp.clip(fixed.rescale(y, np.float32(2.0**-30) / gated.scale), *gated.limits())
            if PROJECTION not in w:
                return y + gated.zero_point - state.zero_point, cell
            y = project(y, gated, PROJECTION, w.get(_PROJECTION_BIAS), 1 / state.scale)
            limit = int(min(self.proj_clip / self.out.scale, 127))
            y = held(y + state.zero_point, 8)
            return (jnp.clip(y, -limit, limit) if limit else y) - state.zero_point, cell

        y, *states = self._over_time(step, operands)
        return y + state.zero_point - self.out.zero_point, *states


class LSTM(UNIDIRECTIONAL_SEQUENCE_LSTM):
    """One step."""

    time_major: bool = True

    def check(self) -> None:
        require(len(self.operands) != 5, "is of the obsolete basic kind, which jaxnn does not run")
        super().check()

    def check_shapes(self, x: Array, *rest: Any) -> None:
        super().check_shapes(x[None], *rest)

    def _over_time(self, step: Callable[..., Any], operands: Sequence[Any]) -> tuple[Array, ...]:
        y, *states = super()._over_time(step, [operands[0][None], *operands[1:]])
        return y[0], *states
