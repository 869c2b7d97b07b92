"""One TFLite operator on its way to ncnn."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxnn.convert.to_ncnn.builder import LayoutBuilder
from jaxnn.convert.tracing.expressions import Axes
from jaxnn.core import Node, Shape, Source, Weights
from jaxnn.errors import Error
from jaxnn.ops.ncnn.activation import Activation

CONVERTERS: dict[str, Callable[["Conversion"], None]] = {}


def converts(
    *kinds: str,
) -> Callable[[Callable[["Conversion"], None]], Callable[["Conversion"], None]]:
    def register(function: Callable[["Conversion"], None]) -> Callable[["Conversion"], None]:
        CONVERTERS.update(dict.fromkeys(kinds, function))
        return function

    return register


@dataclass
class Conversion:
    """An `Error` from a converter continues the sentence "ncnn has no counterpart of KIND ..."."""

    builder: LayoutBuilder
    node: Node
    weights: Weights

    @property
    def op(self) -> Any:
        return self.node.op

    @property
    def out_shape(self) -> Shape:
        return self.builder.shapes[self.node.outputs[0]]

    def is_computed(self, index: int) -> bool:
        return self.op.operands[index].source is Source.COMPUTED

    def tensor(self, index: int = 0) -> str:
        if not self.is_computed(index):
            raise Error("on stored data")
        before = self.op.operands[:index]
        return self.node.inputs[sum(bool(t) and t.source is Source.COMPUTED for t in before)]

    def shape(self, index: int = 0) -> Shape:
        return (
            self.builder.shapes[self.tensor(index)]
            if self.is_computed(index)
            else self.op.ins[index].shape
        )

    def stored(self, index: int) -> Any:
        """A stored operand, with a kernel in Flax's order; None if there is no such operand."""
        if not self.op.operand(index):
            return None
        if self.is_computed(index):
            raise Error("with computed weights or sizes")
        name = self.op.stored.get(index)
        return np.asarray(self.weights[name]) if name else self.op.operands[index].values

    def operand(self, index: int, axes: Axes, rank: int) -> str:
        """An operand, stored or not, in an order of the axes that it is broadcast to."""
        own = tuple(axis - rank + len(self.shape(index)) for axis in axes)
        if self.is_computed(index):
            return self.builder.get(self.tensor(index), own)
        array = self.stored(index)
        present = [axis for axis in own if axis >= 0]
        moved = np.moveaxis(array, present, range(len(present)))
        return self.builder.constant(moved.reshape([array.shape[a] if a >= 0 else 1 for a in own]))

    def fused(self) -> dict[str, Any]:
        """The fused activation, as the parameters of a layer with a kernel."""
        low, high = self.op.bounds
        if high < np.inf:
            return {"activation_type": int(Activation.CLIP), "activation_params": (low, high)}
        return {"activation_type": int(Activation.RELU)} if low == 0 else {}

    def give(self, blob: str, axes: Axes, *, clamped: bool = False) -> None:
        low, high = self.op.bounds
        if not clamped and low > -np.inf:
            bounds = {"min": low, "max": high} if high < np.inf else {}
            blob = self.builder.layer("Clip" if bounds else "ReLU", blob, **bounds)
        self.builder.hold(self.node.outputs[0], blob, axes)
