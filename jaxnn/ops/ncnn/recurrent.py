"""The recurrent types. Their input is `(steps, features)`."""

import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from operator import itemgetter
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxnn import layers
from jaxnn.core import Shape, Weights, WeightSpec
from jaxnn.errors import Error
from jaxnn.layers.integer import int8
from jaxnn.ops.ncnn import mat
from jaxnn.ops.ncnn.declaration import param, remaining_size
from jaxnn.ops.ncnn.int8 import Quantizable, scale_of

_KERNELS = "weight", "recurrent"


class Direction(IntEnum):
    FORWARD = 0
    REVERSE = 1
    BOTH = 2


class _Recurrent(Quantizable):
    """Each weight has a leading axis for the directions, and so has each state."""

    gates: ClassVar[int]

    num_output: int = param(0, least=1)
    weight_data_size: int = param(1)
    direction: Direction = param(2)
    int8_scale_term: int = param(8, int8=2)

    @property
    def reversals(self) -> tuple[bool, ...]:
        return [(False,), (True,), (False, True)][self.direction]

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return (self.num_output,)

    @property
    def bias_size(self) -> int:
        return self.gates * self.state_sizes[-1]

    @property
    def num_input(self) -> int:
        sizes = len(self.reversals), self.gates, self.state_sizes[-1]
        return remaining_size(self.weight_data_size, *sizes)

    def arity(self) -> range:
        return range(1, 2 + len(self.state_sizes), len(self.state_sizes))

    def matrices(self, name: str, inputs: int, outputs: int) -> WeightSpec:
        shape = (len(self.reversals), outputs, inputs)
        return WeightSpec(name, shape, (0, 2, 1), tagged=True, fan_in=inputs)

    def weights(self) -> Iterator[WeightSpec]:
        width = self.gates * self.state_sizes[-1]
        kernels = [
            self.with_scales(self.matrices(name, inputs, width))
            for name, inputs in zip(_KERNELS, (self.num_input, self.num_output))
        ]
        yield kernels[0]
        yield WeightSpec("bias", (len(self.reversals), self.bias_size), tagged=True)
        yield kernels[1]
        if self.state_sizes[-1] != self.num_output:
            yield self.matrices("projection", self.state_sizes[-1], self.num_output)
        for kernel in kernels if self.int8_mode else ():
            yield scale_of(kernel, (len(self.reversals), 1, width))

    def conform(self, x: Shape, *states: Shape) -> Sequence[Shape]:
        for state, size in zip(states, self.state_sizes):
            if state[-1] != size or math.prod(state) % (len(self.reversals) * size):
                raise Error(f"expects a state of shape {(len(self.reversals), size)}")
        return [mat.viewed(x, "hw", w=self.num_input), *states]

    def scan(
        self, x: Array, states: Sequence[Array], *weights: Any, **settings: Any
    ) -> tuple[Array, ...]:
        """For one direction, the outputs and then the last states."""
        raise NotImplementedError

    def __call__(self, weights: Weights, x: Array, *states: Array) -> tuple[Array, ...]:
        count = len(self.reversals)
        states = states or tuple(jnp.zeros((count, size), x.dtype) for size in self.state_sizes)
        rows = [state.reshape(-1, state.shape[-1]) for state in states]
        kernels = (self.kernel(weights, n) if self.int8_mode else weights[n] for n in _KERNELS)
        arrays = *kernels, weights["bias"], weights.get("projection")
        product = _int8_product if self.int8_mode else layers.dense
        runs = []
        for i, reverse in enumerate(self.reversals):
            first, own = jax.tree.map(itemgetter(i), (rows, arrays))
            runs.append(self.scan(x, first, *own, reverse=reverse, product=product))
        outputs, *lasts = zip(*runs)
        # A state comes back in the shape that it was given in, with any spare rows unchanged.
        updated = (row.at[:count].set(jnp.stack(last)) for row, last in zip(rows, lasts))
        return jnp.hstack(outputs), *(new.reshape(old.shape) for new, old in zip(updated, states))


def _int8_product(x: Array, kernel: int8.Quantized) -> Array:
    return int8.dynamic_matmul(jnp.atleast_2d(x), kernel).reshape(*x.shape[:-1], -1)


class RNN(_Recurrent, index=38):
    """A plain recurrent layer with tanh. A second input and output hold its state."""

    gates = 1

    def scan(
        self, x: Array, states: Sequence[Array], *weights: Any, **settings: Any
    ) -> tuple[Array, ...]:
        return layers.rnn(x, states[0], *weights[:3], **settings)


class GRU(_Recurrent, index=78):
    """A gated recurrent unit. A second input and output hold its state."""

    gates = 3

    @property
    def bias_size(self) -> int:
        return 4 * self.num_output

    def scan(
        self, x: Array, states: Sequence[Array], *weights: Any, **settings: Any
    ) -> tuple[Array, ...]:
        return layers.gru(x, states[0], *weights[:3], **settings)


class LSTM(_Recurrent, index=39):
    """A long short-term memory. Two more inputs and outputs hold its hidden and cell states."""

    gates = 4

    hidden_size: int = param(3, like="num_output", least=1)

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return self.num_output, self.hidden_size

    def scan(
        self, x: Array, states: Sequence[Array], *weights: Any, **settings: Any
    ) -> tuple[Array, ...]:
        y, last = layers.lstm(x, (states[0], states[1]), *weights, **settings)
        return y, *last
