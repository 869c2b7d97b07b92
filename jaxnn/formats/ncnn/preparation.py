"""What `compile` does once to the weights of ncnn's layers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxnn.core import Op, Shape, Weights, rules
from jaxnn.layers import cpu
from jaxnn.layers.definitions import Geometry
from jaxnn.ops.ncnn.convolution import Convolving
from jaxnn.ops.ncnn.int8 import Quantizable
from jaxnn.passes.prepare import of_floats


@dataclass(frozen=True)
class _Rounding:
    op: Op
    in_bytes: bool = False

    def __call__(self, weights: Weights) -> Weights:
        rest = dict(weights)
        for spec in self.op.weights():
            if how := spec.quantization:
                integers = how.integers(rest.pop(spec.name), rest[how.scale])
                rest[f"{spec.name}_integers"] = (
                    integers.astype(np.int8) if self.in_bytes else integers
                )
        return rest


def _rounding(op: Quantizable, *_: Shape) -> _Rounding | None:
    return _Rounding(op) if op.int8_mode else None


def _convolution(op: Convolving, x: Shape, *_: Shape) -> Any:
    if op.dynamic or op.groups > 1 or (op.rank, len(x)) != (2, 3):
        return _rounding(op)
    kernel, padding = (*op.window, x[0], op.num_output), tuple(op.padding(x[1:], op.window))
    geometry = Geometry((*x[1:], x[0]), kernel, op.stride, op.dilation, padding)
    return _Rounding(op, cpu.suits_bytes(geometry)) if op.int8_mode else of_floats(geometry)


preparation: Callable[..., Any] = rules(
    lambda *_: None, {Quantizable: _rounding, Convolving: _convolution}
)
