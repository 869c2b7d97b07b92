"""RNN and SVDF. Like an LSTM, each gives its next state after its output."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxnn.errors import require
from jaxnn.layers.integer import fixed_point as fixed
from jaxnn.layers.integer.sums import Sum
from jaxnn.layers.linear import matmul
from jaxnn.ops.tflite.linear import hybrid_matmul, integer_product
from jaxnn.ops.tflite.operands import Real
from jaxnn.ops.tflite.recurrent import Recurrent, activate, held, over_time, starting


class UNIDIRECTIONAL_SEQUENCE_RNN(Recurrent):
    trained: ClassVar = {1: "weight", 2: "recurrent", 3: "bias"}
    kernel_axes: ClassVar = {1: (1, 0), 2: (1, 0)}

    time_major: bool = False

    def check(self) -> None:
        super().check()
        require(not self.is_integer, "runs on floats only")

    def check_shapes(self, x: Array, kernel: Array, recurrent: Array, bias: Array, _: Any) -> None:
        inputs, units = kernel.shape
        fits = x.shape[2:] == (inputs,) and (recurrent.shape, bias.shape) == (
            (units, units),
            (units,),
        )
        require(fits, "has weights that do not fit its input")

    def compute(
        self, x: Real, kernel: Real, recurrent: Real, bias: Real, state: Any
    ) -> tuple[Array, ...]:
        def step(x: Array, hidden: Array) -> tuple[Array]:
            y = hybrid_matmul(self, 1, x, kernel) + hybrid_matmul(self, 2, hidden, recurrent)
            return (activate(self.fused_activation_function, y + bias),)

        return over_time(
            step, x, self.time_major, bias.shape, [state], (x, kernel, recurrent, bias)
        )


class RNN(UNIDIRECTIONAL_SEQUENCE_RNN):
    """One step."""

    time_major: bool = True

    def check_shapes(self, x: Array, *rest: Any) -> None:
        super().check_shapes(x[None], *rest)

    def compute(
        self, x: Real, kernel: Real, recurrent: Real, bias: Real, state: Any
    ) -> tuple[Array, ...]:
        _, hidden = super().compute(x[None], kernel, recurrent, bias, state)
        return hidden, hidden


class SVDF(Recurrent):
    """Its state is each filter's latest results, the newest last."""

    trained: ClassVar = {1: "weight", 2: "time", 3: "bias"}
    kernel_axes: ClassVar = {1: (1, 0)}

    rank: int = 0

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

    def _pooled(self, features: Array, time: Array, state: Array | None) -> tuple[Array, Array]:
        batch = len(features)
        past = starting(state, (batch, time.size), features).reshape(batch, *time.shape)
        memory = jnp.concatenate([past[..., 1:], features[..., None]], -1)
        y = (memory * time).reshape(batch, len(time) // self.rank, -1).sum(-1, features.dtype)
        return y, memory.reshape(batch, -1)

    def compute(
        self, x: Real, kernel: Real, time: Real, bias: Real | None, state: Any
    ) -> tuple[Array, Array]:
        y, memory = self._pooled(hybrid_matmul(self, 1, x, kernel), time, state)
        return activate(self.fused_activation_function, y if bias is None else y + bias), memory

    def integers(
        self, x: Array, kernel: Array, time: Array, bias: Sum | None, state: Any
    ) -> tuple[Array, Array]:
        first, second, third, _, kept = self.ins
        total = integer_product(matmul, x, kernel, self.ins, len(kernel)).low
        features = held(fixed.rescale(total, first.scale * second.scale / kept.scale), kept.bits)
        y, memory = self._pooled(features, time, state)
        return fixed.rescale(
            Sum.of(y).plus(bias).low, kept.scale * third.scale / self.out.scale
        ), memory
