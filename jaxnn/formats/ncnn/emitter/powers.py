"""Layers around ncnn's POW, which gives 2.4e38 or NaN for a base of 0 or less."""

from dataclasses import replace
from typing import Any

from jaxnn.core import Builder, Graph, Model, NetWeights, Node, rewrite
from jaxnn.ops.ncnn.activation import Clip
from jaxnn.ops.ncnn.arithmetic import Binary, BinaryOp, Unary, UnaryOp


def _for_any_base(builder: Builder, node: Node) -> Node:
    def layer(op: Any, *blobs: str) -> str:
        return builder.add(op, *blobs, name=f"{node.name}/{op.kind.lower()}")[0]

    def unary(mode: Unary, x: str) -> str:
        return layer(UnaryOp.of(op_type=mode), x)

    def binary(mode: Binary, x: str, y: str | float) -> str:
        if isinstance(y, str):
            return layer(BinaryOp.of(op_type=mode), x, y)
        return layer(BinaryOp.of(op_type=mode, with_scalar=1, b=float(y)), x)

    def is_positive(x: str) -> str:
        return unary(Unary.CEIL, layer(Clip.of(min=0.0, max=1.0), x))

    op: Any = node.op
    x, power = (*node.inputs, op.b)[:2]
    size = unary(Unary.ABS, x)
    is_zero = binary(Binary.RSUB, is_positive(size), 1)
    result = binary(Binary.POW, binary(Binary.ADD, size, is_zero), power)
    # The result is multiplied by 1 less this: by 0 at zero, and by -1 for a negative odd power.
    less = binary(Binary.MUL, is_zero, op.b > 0 if op.with_scalar else is_positive(power))
    if not op.with_scalar or op.b % 2 == 1:
        turn: str | float = 2
        if not op.with_scalar:
            half = binary(Binary.MUL, power, 0.5)
            turn = binary(Binary.MUL, binary(Binary.SUB, half, unary(Unary.FLOOR, half)), 4)
        less = binary(Binary.ADD, less, binary(Binary.MUL, is_positive(unary(Unary.NEG, x)), turn))
    inputs = result, binary(Binary.RSUB, less, 1)
    return replace(node, op=BinaryOp.of(op_type=Binary.MUL), inputs=inputs)


def with_any_base(graph: Graph, weights: NetWeights, kept: set[str]) -> Model:
    """`kept` are the layers that came from a file, and stay as they are."""

    def rule(builder: Builder, node: Node) -> Node:
        is_power = isinstance(node.op, BinaryOp) and node.op.op_type is Binary.POW
        return _for_any_base(builder, node) if is_power and node.name not in kept else node

    return rewrite(graph, weights, rule)
