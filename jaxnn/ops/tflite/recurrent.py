"""Operators with state. A net keeps none between calls, so each call starts from zero."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn.core import Source
from jaxnn.errors import Error, require
from jaxnn.layers.integer import fixed_point as fixed
from jaxnn.layers.integer.sums import Sum
from jaxnn.layers.linear import matmul
from jaxnn.layers.normalization import layer_norm
from jaxnn.layers.varying import varying_like
from jaxnn.ops.tflite.declaration import BOUNDS, Activation, Operator
from jaxnn.ops.tflite.linear import integer_product
from jaxnn.ops.tflite.operands import Real

_GATES = ("input", "forget", "cell", "output")
KERNEL, RECURRENT, BIAS, _NORM = 1, 5, 12, 20
"""Where the operands of each kind begin, with one for each gate."""
_PEEPHOLES = {0: 9, 1: 10, 3: 11}
PROJECTION, _PROJECTION_BIAS, _HIDDEN, _CELL = 16, 17, 18, 19


def _activate(activation: int, x: Array) -> Array:
    if activation == Activation.TANH:
        return jnp.tanh(x)
    return jnp.clip(x, *BOUNDS[Activation(activation)]) if activation in BOUNDS else x


def _held(x: Array, bits: int) -> Array:
    return jnp.clip(x, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _tabulated(function: Callable[[Array, int], Array], whole: int) -> Array:
    """For all of int16. Within the loop, so long a computation would be very slow to compile."""
    with jax.ensure_compile_time_eval():
        return function(jnp.arange(-(2**15), 2**15, dtype=jnp.int32), whole)


class UNIDIRECTIONAL_SEQUENCE_LSTM(Operator):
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

    fused_activation_function: int = Activation.NONE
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

    def _over_time(self, step: Callable[..., Any], operands: Sequence[Any]) -> Array:
        x = operands[0] if self.time_major else operands[0].swapaxes(0, 1)
        zeros = tuple(jnp.zeros((x.shape[1], n), x.dtype) for n in operands[RECURRENT + 1].shape)
        start = varying_like(zeros, operands)
        _, y = lax.scan(lambda state, x: (new := step(x, *state), new[0]), start, x)
        return y if self.time_major else y.swapaxes(0, 1)

    def compute(self, *operands: Any) -> Array:
        w = dict(item for item in enumerate(operands) if item[1] is not None)

        def step(x: Array, hidden: Array, cell: Array) -> tuple[Array, Array]:
            def gate(i: int, cell: Array) -> Array:
                y = matmul(x, w[KERNEL + i]) + matmul(hidden, w[RECURRENT + i])
                y += cell * w[_PEEPHOLES[i]] if _PEEPHOLES.get(i) in w else 0
                y = (layer_norm(y, -1, 1e-8) * w[_NORM + i] if _NORM + i in w else y) + w[BIAS + i]
                return _activate(self.fused_activation_function, y) if i == 2 else jax.nn.sigmoid(y)

            keep = gate(1, cell)
            cell = keep * cell + (gate(0, cell) if KERNEL in w else 1 - keep) * gate(2, cell)
            cell = jnp.clip(cell, -self.cell_clip, self.cell_clip) if self.cell_clip > 0 else cell
            y = gate(3, cell) * _activate(self.fused_activation_function, cell)
            if PROJECTION in w:
                y = matmul(y, w[PROJECTION]) + w.get(_PROJECTION_BIAS, 0)
                y = jnp.clip(y, -self.proj_clip, self.proj_clip) if self.proj_clip > 0 else y
            return y, cell

        return self._over_time(step, operands)

    def integers(self, *operands: Any) -> Array:
        w = dict(item for item in enumerate(operands) if item[1] is not None)
        t, gated, state = self.ins, self.intermediates[4], self.ins[_HIDDEN]
        exponent, per_gate_unit = round(math.log2(t[_CELL].scale)), np.float32(2**12)

        def project(x: Array, of: Any, index: int, bias: Sum | None, gain: Any) -> Array:
            total = integer_product(matmul, x, w[index], (of, t[index]), x.shape[-1])
            return fixed.rescale(total.plus(bias).low, t[index].scale * of.scale * gain)

        def step(x: Array, hidden: Array, cell: Array) -> tuple[Array, Array]:
            def gate(i: int, cell: Array) -> Array:
                y = _held(project(x, t[0], KERNEL + i, w[BIAS + i], per_gate_unit), 16)
                y = _held(y + project(hidden, state, RECURRENT + i, None, per_gate_unit), 16)
                if (index := _PEEPHOLES.get(i)) in w:
                    gain = t[index].scale * per_gate_unit * np.float32(2.0**exponent)
                    y = _held(y + fixed.rescale(cell * w[index], gain), 16)
                return _tabulated(fixed.tanh16 if i == 2 else fixed.logistic16, 3)[y + 2**15]

            keep = gate(1, cell)
            new = (gate(0, cell) if KERNEL in w else 2**15 - 1 - keep) * gate(2, cell)
            cell = _held(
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
            y = _held(y + state.zero_point, 8)
            return (jnp.clip(y, -limit, limit) if limit else y) - state.zero_point, cell

        return self._over_time(step, operands) + state.zero_point - self.out.zero_point


class SVDF(Operator):
    """Without the state of earlier calls, only the newest of its taps in time has an input."""

    trained: ClassVar = {1: "weight", 2: "time", 3: "bias"}
    kernel_axes: ClassVar = {1: (1, 0)}

    rank: int = 0
    fused_activation_function: int = Activation.NONE

    def check(self) -> None:
        super().check()
        _, _, _, bias, state = self.operands
        if self.is_integer:
            require(state and len(state.scales) == 1, "needs a scale for its state")
            require(not bias or bias.bits > 16, "needs a bias of 32 bits")

    def check_shapes(self, x: Array, kernel: Array, time: Array, bias: Any, _: Any) -> None:
        inputs, filters = kernel.shape
        fits = x.shape[1:] == (inputs,) and time.shape[:-1] == (filters,) and time.size
        require(fits and self.rank > 0 and filters % self.rank == 0, "has weights that do not fit")
        require(bias is None or bias.shape == (filters // self.rank,), "has a bias of another size")

    def _pooled(self, features: Array, time: Array) -> Array:
        return (
            (features * time[:, -1]).reshape(len(features), -1, self.rank).sum(-1, features.dtype)
        )

    def compute(self, x: Real, kernel: Real, time: Real, bias: Real | None, _: None) -> Array:
        y = self._pooled(matmul(x, kernel), time)
        return _activate(self.fused_activation_function, y if bias is None else y + bias)

    def integers(self, x: Array, kernel: Array, time: Array, bias: Sum | None, _: None) -> Array:
        first, second, third, _bias, state = self.ins
        total = integer_product(matmul, x, kernel, self.ins, len(kernel)).low
        features = _held(fixed.rescale(total, first.scale * second.scale / state.scale), state.bits)
        y = Sum.of(self._pooled(features, time)).plus(bias)
        return fixed.rescale(y.low, state.scale * third.scale / self.out.scale)
