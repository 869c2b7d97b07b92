"""What `optimize` knows of TFLite alone: which operators are idle, and which have simpler ones."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxnn.core import Node, Peepholes, Source, Tensor, rules
from jaxnn.layers.windows import spans
from jaxnn.ops.tflite import OPERATORS, Operator
from jaxnn.ops.tflite.arithmetic import ADD, CAST, DIV, MUL
from jaxnn.ops.tflite.control_flow import Calling
from jaxnn.ops.tflite.convolution import CONV_2D, SAME, VALID
from jaxnn.ops.tflite.declaration import Fused
from jaxnn.ops.tflite.shaping import CONCATENATION, PAD, RESHAPE, SHAPE, SQUEEZE, TRANSPOSE
from jaxnn.passes.optimize.context import Context


def _keeps_type(op: Operator, node: Node) -> bool:
    is_plain = not (isinstance(op, Fused) and op.fused_activation_function)
    return is_plain and len(node.inputs) == 1 and op.ins[0].encodes_like(op.out)


def _keeps_shape(op: Operator, node: Node, known: Context) -> bool:
    if not _keeps_type(op, node) or op.ins[0].source is not Source.COMPUTED:
        return False
    return known.shapes.get(node.inputs[0], "unknown") == known.shapes.get(node.outputs[0])


def _order(op: TRANSPOSE) -> np.ndarray | None:
    return op.ins[1].values % op.ins[1].values.size if op.ins[1].data else None


def _is_in_order(op: TRANSPOSE, node: Node, _: Context) -> bool:
    order = _order(op)
    return order is not None and _keeps_type(op, node) and bool((np.diff(order) > 0).all())


def _is_neutral(op: Operator, node: Node, known: Context) -> bool:
    value = known.weights(node).get("input1")
    return value is not None and _keeps_shape(op, node, known) and bool((value == op.neutral).all())


_IDLE: dict[Any, Any] = {
    RESHAPE | SQUEEZE | PAD: _keeps_shape,
    CAST: lambda op, node, _: _keeps_type(op, node),
    CONCATENATION: lambda op, node, _: len(op.operands) == 1 and _keeps_type(op, node),
    TRANSPOSE: _is_in_order,
    ADD | MUL | DIV: _is_neutral,
}


def _constant(known: Context, blob: str) -> np.ndarray | None:
    """The result of an operator that has only stored operands, or that gives a fixed shape."""
    node: Any = known.source(blob, Operator)
    if not node or node.op.kind not in OPERATORS or node.op.out.variable or not node.op.operands:
        return None
    if isinstance(node.op, SHAPE) and node.inputs and node.inputs[0] in known.shapes:
        return np.asarray(node.op({}, np.broadcast_to(0, known.shapes[node.inputs[0]])))
    is_stored = all(t and t.source is Source.STORED for t in node.op.operands)
    return known.evaluated(node, []) if is_stored and not isinstance(node.op, Calling) else None


def _with_constants(op: Operator, node: Node, known: Context) -> Node | None:
    places = [index for index, t in enumerate(op.operands) if t and t.source is Source.COMPUTED]
    values = {index: _constant(known, name) for index, name in zip(places, node.inputs)}
    found = {index: x for index, x in values.items() if x is not None}
    if not found or isinstance(op, Calling):
        return None
    operands, weights = list(op.operands), known.weights(node)
    for index, x in found.items():
        old: Any = operands[index]
        operands[index] = replace(Tensor.stored(x.astype(old.dtype)), name=old.name)
    op = replace(op, operands=tuple(operands))
    for index, spec in zip(op.stored, op.weights()):
        if index in found:
            weights[spec.name] = found[index].astype(np.float32).transpose(spec.order)
    if weights:
        known.builder.weights[node.name] = weights
    inputs = (name for index, name in zip(places, node.inputs) if index not in found)
    return replace(node, op=op, inputs=tuple(inputs))


def _rewired(node: Node, op: Operator, before: Node) -> Node | None:
    """The node, on the input of the one before it."""
    source: Any = before.op
    if len(before.inputs) != 1 or source.operands[0].source is not Source.COMPUTED:
        return None
    op = replace(op, operands=(source.operands[0], *op.operands[1:]))
    return replace(node, op=op, inputs=(*before.inputs, *node.inputs[1:]))


def _before(op: Operator, node: Node, known: Context, kind: Any) -> Any:
    is_computed = op.operands[0] and op.operands[0].source is Source.COMPUTED
    before = known.source(node.inputs[0], kind) if is_computed else None
    return before if before and _keeps_type(before.op, before) else None


def _transpose(op: TRANSPOSE, node: Node, known: Context) -> Node | None:
    before = _before(op, node, known, TRANSPOSE)
    if not before or (first := _order(before.op)) is None or (second := _order(op)) is None:
        return None
    return _rewired(
        node, op.with_operand(1, data=first[second].astype(op.ins[1].dtype).tobytes()), before
    )


def _reshape(op: RESHAPE, node: Node, known: Context) -> Node | None:
    before = _before(op, node, known, RESHAPE | SQUEEZE)
    return _rewired(node, op, before) if before else None


def _padded(op: CONV_2D, node: Node, known: Context) -> Node | None:
    """TFLite has no other padding than SAME, which with a stride depends on the size."""
    before = _before(op, node, known, PAD)
    if not before or op.padding != VALID or before.op.operand(2) or op.roles[0]:
        return None
    size = known.shapes.get(before.inputs[0])
    if not size and max(op.stride) > 1:
        return None
    same, span = replace(op, padding=SAME), spans(op.ins[1].shape[:-2], op.dilation)
    wanted = [(0, 0), *same.pads(size[1:] if size else span, span), (0, 0)]
    return _rewired(node, same, before) if np.array_equal(before.op.ins[1].values, wanted) else None


def _constant_last(op: Operator, node: Node, known: Context) -> Node | None:
    if op.kind not in ("ADD", "MUL") or list(op.stored) != [0]:
        return None
    known.builder.weights[node.name] = {"input1": known.weights(node)["input0"]}
    return replace(node, op=replace(op, operands=op.operands[::-1]))


def _in_float32(node: Node, names: set[str]) -> Node:
    op: Any = node.op
    for index, name in op.stored.items():
        if name in names and op.ins[index].dtype == "float16":
            op = op.with_operand(index, dtype="float32", dequantized=False, data=b"", sample=b"")
    return replace(node, op=op)


_SIMPLER: dict[Any, Any] = {
    TRANSPOSE: _transpose,
    RESHAPE: _reshape,
    CONV_2D: _padded,
    ADD | MUL: _constant_last,
}
PEEPHOLES = Peepholes(
    is_idle=rules(lambda *_: False, _IDLE),
    simpler=(rules(lambda *_: None, {Operator: _with_constants}), rules(lambda *_: None, _SIMPLER)),
    in_float32=_in_float32,
)
