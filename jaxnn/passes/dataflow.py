"""What ops do with the values of their inputs, which several passes go by."""

from collections.abc import Sequence

from jaxnn.core import Node, Op, rules
from jaxnn.ops.ncnn import detection, resampling, reshaping, slicing
from jaxnn.ops.tflite import Operator, arithmetic, shaping

_value_inputs = rules(
    lambda _, inputs: inputs,
    {
        detection.PriorBox | shaping.SHAPE: lambda _, inputs: (),
        resampling.Interp | reshaping.Reshape | slicing.Crop: lambda _, inputs: inputs[:1],
    },
)


def value_inputs(node: Node) -> Sequence[str]:
    """The inputs whose values matter, and not only their shapes."""
    return _value_inputs(node.op, node.inputs)


def only_moves(op: Op) -> bool:
    """Whether its outputs are the elements of its inputs, rearranged."""
    return isinstance(op, reshaping.Movement) or (isinstance(op, Operator) and op.only_moves)


def only_converts(node: Node) -> bool:
    """Whether its output is its input, quantised otherwise."""
    return isinstance(node.op, arithmetic.QUANTIZE | arithmetic.DEQUANTIZE) and bool(node.inputs)
