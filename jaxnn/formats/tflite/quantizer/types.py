"""Changes to the types of a TFLite graph's tensors, which producers and consumers must share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxnn.core import (
    Builder,
    Graph,
    Model,
    NetWeights,
    Node,
    Source,
    Tensor,
    forms,
    map_nodes,
    rewrite,
)
from jaxnn.errors import Error
from jaxnn.ops.tflite.control_flow import Calling
from jaxnn.ops.tflite.custom import Opaque
from jaxnn.ops.tflite.declaration import Activation, Fused, Operator
from jaxnn.ops.tflite.linear import Filter
from jaxnn.passes.bypass import bypass
from jaxnn.quantization.sensitivity import Rounding


def propagate_types(graph: Graph, changed: Mapping[str, Tensor] = {}) -> Graph:
    """Tells each operator the types of its inputs, after their producers have changed."""
    known = dict(graph.tensors)

    def retyped(node: Node) -> Node:
        op = with_input_types(node.op, [known[name] for name in node.inputs])
        results = tuple(changed.get(name, t) for name, t in zip(node.outputs, op.results))
        known.update(zip(node.outputs, results))
        return replace(node, op=replace(op, results=results))

    return map_nodes(graph, retyped)


def with_input_types(old: Any, inputs: Sequence[Tensor]) -> Operator:
    pending, was = iter(inputs), old.computed
    operands = (next(pending) if t and t.source is Source.COMPUTED else t for t in old.operands)
    kept = old.only_moves and was and all(was[0].encodes_like(t) for t in old.results)
    results = (t.with_encoding_of(inputs[0]) if kept else t for t in old.results)
    op = replace(old, operands=tuple(operands), results=tuple(results))
    if not isinstance(op, Filter):
        return op
    # A bias is in units of the input's scale times the kernel's, so it follows the input.
    (before, _, bias), (after, kernel, _) = old.parts(old.operands), op.parts(op.operands)
    if before.scales == after.scales or not (bias and bias.quantized and after.quantized):
        return op
    scales = tuple(float(after.scale * np.float32(scale)) for scale in kernel.scales)
    data = np.rint(bias.values * (float(before.scale) / float(after.scale))).astype(bias.dtype)
    zeros = (0,) * len(scales)
    return op.with_operand(op.roles[2], scales=scales, zero_points=zeros, data=data.tobytes())


def float_op(op: Any, **changes: Any) -> Operator:
    """The operator in floats. `changes` apply to each of its tensors."""

    def plain(t: Tensor) -> Tensor:
        if t.quantized:
            data = t.real(t.values.astype(np.int64) - t.zero_point).tobytes() if t.data else b""
            t = replace(t.with_encoding_of(Tensor(())), data=data, dequantized=False)
        return replace(t, **changes)

    is_plain = isinstance(op, Fused) and not (op.fused_activation_function or op.only_moves)
    if is_plain and op.out.quantized:  # Converters drop a ReLU that the range already applies.
        low, high = map(op.out.real, op.out.limits())
        activation = Activation.RELU6 if abs(high - 6) < 0.05 else Activation.RELU
        op = replace(op, fused_activation_function=activation) if low == 0 else op
    if isinstance(op, Calling):
        op = replace(op, subgraphs=tuple((n, dequantize(g, {})[0]) for n, g in op.subgraphs))
    operands, results = tuple(t and plain(t) for t in op.operands), tuple(map(plain, op.results))
    return replace(op, operands=operands, results=results, intermediates=())


def plain_op(op: Any) -> Operator:
    """In floats, and without what the file noted of its tensors, so that like layers are equal."""
    op = float_op(op, name=b"", sample=b"", symmetric=False, axis=0)
    for index in op.stored:
        data = b"" if op.kernel_axes or op.ins[index].dequantized else op.ins[index].data
        op = op.with_operand(index, dtype="float32", dequantized=False, data=data)
    return op


def dequantize(graph: Graph, weights: NetWeights) -> Model:
    """Every operator in floats, and without those that only converted between types."""
    for node in graph.nodes:
        if isinstance(op := node.op, Opaque) and any(
            t and t.quantized and not t.dequantized for t in (*op.operands, *op.results)
        ):
            raise Error(f"{node} is quantised, and its float form is not known")
    graph = bypass(graph, lambda node: isinstance(graph.form(node), forms.Convert))
    siblings = tuple(dequantize(each, {})[0] for each in graph.siblings)
    unread = tuple(
        (n, t.with_encoding_of(Tensor(())) if t.quantized else t) for n, t in graph.input_types
    )
    floats = map_nodes(
        graph, lambda n: replace(n, op=float_op(n.op)), siblings=siblings, input_types=unread
    )
    return propagate_types(floats), weights


def separate(graph: Graph, weights: NetWeights) -> tuple[Model, Model]:
    def twin(builder: Builder, node: Node) -> Node:
        op: Any = node.op
        if not graph.dialect.quantizer.rounds(op):
            return node
        stored = {key: t for key, t in op.stored_types.items() if t.quantized and t.bits <= 16}
        if not (op.is_integer or all(t.dequantized for t in stored.values())):
            return node  # It finds the range of its input by itself.
        own = {key: np.asarray(x) for key, x in weights.get(node.name, {}).items()}
        builder.weights[node.name] = own | {
            k: t.real(t.centered(own[k])) for k, t in stored.items()
        }
        return replace(node, op=Rounding(inputs=tuple(op.computed), result=op.out))

    return rewrite(graph, weights, twin), dequantize(graph, weights)
