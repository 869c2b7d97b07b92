"""Resource variables. The reader gives these operators the variable's value as one more blob."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.core import Weights
from jaxnn.errors import require
from jaxnn.ops.tflite.declaration import Movement, Operator


class VAR_HANDLE(Operator):
    container: bytes = b""
    shared_name: bytes = b""

    def check(self) -> None:
        require(not self.operands and len(self.results) == 1, "needs one output, and no input")

    def compute(self) -> np.ndarray:
        return np.zeros((), np.int32)


class READ_VARIABLE(Movement):
    only_moves = False

    def check(self) -> None:
        require(self.operand(0) and len(self.operands) == len(self.results) == 1, "needs a handle")

    def compute(self, _: Any, value: Array) -> Array:
        return value


class ASSIGN_VARIABLE(READ_VARIABLE):
    def check(self) -> None:
        fits = len(self.operands) == 2 and all(self.operands) and not self.results
        require(fits and self.ins[1].is_numeric, "needs a handle and numbers, and has no output")


class Unassigned(Operator, abstract=True):
    """A variable's value before anything is assigned to it. No file has this operator."""

    def __call__(self, weights: Weights, *_: Any) -> Array:
        return jnp.zeros(self.out.shape, self.out.held_as)
