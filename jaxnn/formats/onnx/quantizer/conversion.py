"""From floats to QDQ: each int8 layer lies between DequantizeLinears and a QuantizeLinear.

Blobs are uint8 and kernels int8, which is the form that ONNX Runtime fuses on every processor.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxnn.core import (
    Builder,
    Feeds,
    Graph,
    Int8Rule,
    Model,
    NetWeights,
    Node,
    QuantizationOptions,
    Tensor,
    Weights,
    forms,
    map_nodes,
    rewrite,
)
from jaxnn.errors import located, require
from jaxnn.formats.onnx.calling import propagate_types
from jaxnn.formats.onnx.forms import dequantized, form
from jaxnn.formats.onnx.quantizer.floats import dequantize
from jaxnn.ops.onnx.operands import Stored, encoded
from jaxnn.ops.onnx.operators import Operator, opset_of
from jaxnn.passes.optimize import simplified
from jaxnn.quantization.int4 import Rounder
from jaxnn.quantization.planning import Calibration, check_weights, covering, int8

_OPSET, _INT4_OPSET = 13, 21
"""The first that has a scale for each channel, and the first that has four bits."""
_LARGEST_BIAS = 2**30
_OWN = "Add AveragePool Clip Conv Gemm GlobalAveragePool LeakyRelu MatMul Mul Relu"
_KEPT = "Flatten Identity MaxPool Reshape Resize Slice Split Squeeze Transpose Unsqueeze"
_OUTPUTS: dict[str, Any] = {
    **dict.fromkeys(_OWN.split(), "own"),
    **dict.fromkeys(_KEPT.split(), "kept"),
    **dict.fromkeys(["Sigmoid", "Softmax"], int8(1 / 256, -128)),
    "Concat": "joined",
}
"""For the operators that ONNX Runtime has integer kernels for."""


def rule(op: Any) -> Int8Rule | None:
    if op.kind not in _OUTPUTS or op.unsupported or op.results[0].dtype != "float32":
        return None
    linear = form(op)
    if op.kind in ("Conv", "Gemm") and not (isinstance(linear, forms.Linear) and linear.plain):
        return None
    takes_sizes = any(
        t in op.computed and t.is_real for t in op.operands[op.declaration.reads or 99 :]
    )
    if takes_sizes or (op.kind == "MaxPool" and op.num_outputs > 1):
        return None
    return Int8Rule(_OUTPUTS[op.kind], isinstance(linear, forms.Linear))


def quantize(model: Model, samples: Iterator[Feeds] | None, options: QuantizationOptions) -> Model:
    from jaxnn.loaders.onnx.versions import upgraded

    with located(model[0].source):
        opset = _INT4_OPSET if options.scheme == "int4" else _OPSET
        graph, weights = upgraded(dequantize(*model), opset)
        check_weights(graph, weights)
        if options.scheme != "int8":
            return _weights_only(graph, weights, samples or (), options)
        # No integer kernel does a BatchNorm, or adds a bias that is a layer of its own.
        graph, weights = simplified(graph, weights, {})
        layers, encodings = Calibration((graph, weights), samples or (), options).result()
    unsigned = {
        name: replace(t, dtype="uint8", zero_points=(t.zero_points[0] + 128,))
        for name, t in encodings.items()
    }
    return _with_pairs((graph, weights), layers, unsigned)


def _weights_only(
    graph: Graph, weights: NetWeights, samples: Iterable[Feeds], options: QuantizationOptions
) -> Model:
    """The runtime has no integer kernel for four bits, so rounding the blobs would only lose."""
    free = {n.name: n for n in graph.nodes if n.name not in options.keep_float and not n.constant}
    scales: Mapping[str, Any] = {}
    if options.scheme == "int4":
        floats = (
            name for name, node in free.items() if graph.tensor(node.outputs[0]).dtype == "float32"
        )
        rounder = Rounder(graph, weights, dict.fromkeys(floats, True))
        deque(rounder.watching(samples), 0)
        weights, scales = rounder.result()

    def rounded(node: Node) -> Node:
        if node.name in scales:
            axis = next(w for w in node.op.weights() if w.name == "weight").order[-1]
            return _as_integers(node, "weight", "int4", scales[node.name], 0, axis)
        return _kernels(node, weights.get(node.name, {})) if node.name in free else node

    require((result := map_nodes(graph, rounded)) != graph, "has no layer left to quantise")
    return result, weights


def _with_pairs(model: Model, layers: set[str], encodings: Mapping[str, Tensor]) -> Model:
    """The result of an int8 layer has its old name once it is rounded. Others get a second one."""
    (graph, weights), rounded = model, dict[str, str]()

    def pair(builder: Builder, blob: str, source: str, target: str) -> None:
        t, real = encodings[blob], graph.tensor(blob)
        settings = Stored.of(t.scale), Stored.of(np.array(t.zero_point, t.dtype))
        q, dq = (
            Operator.of(kind, opset_of(graph), Tensor(()), *settings, result=result)
            for kind, result in [
                ("QuantizeLinear", replace(real, dtype=t.dtype)),
                ("DequantizeLinear", replace(real, dequantized=True)),
            ]
        )
        integers = builder.add(q, source, name=f"{blob}/quantize")
        builder.add(dq, *integers, name=f"{blob}/dequantize", outputs=[target])
        rounded[blob] = target

    def is_clamped(node: Node) -> bool:
        """The runtime leaves a ReLU to the range after it, if no pair comes between."""
        after, *others = graph.consumers[blob := node.outputs[0]] or [node, node]
        is_sole = not others and blob not in graph.outputs and after.name in layers
        return is_sole and after.op.kind in ("Relu", "Clip") and not graph.form(node).moves

    def between_pairs(builder: Builder, node: Node) -> Node | None:
        if node.name not in layers:
            return node
        for blob in node.inputs:
            if blob in encodings and blob not in rounded:
                pair(builder, blob, blob, builder.names.fresh(f"{blob}/rounded"))
        new = _operands(node, weights.get(node.name, {}), encodings).renamed(rounded)
        if is_clamped(node):
            rounded[node.outputs[0]] = node.outputs[0]
            return new
        exact = {blob: builder.names.fresh(f"{blob}/exact") for blob in node.outputs}
        builder.append(new.renamed(outputs=exact))
        for blob, source in exact.items():
            pair(builder, blob, source, blob)
        return None

    result, arrays = rewrite(graph, weights, between_pairs)
    return propagate_types(result), arrays


def _scales(kernel: np.ndarray) -> Any:
    """For its last axis. A channel of zeros gets the widest range, which leaves room to train."""
    largest = abs(kernel).reshape(-1, kernel.shape[-1]).max(0)
    return np.float32(np.where(largest > 1e-12, largest, max(largest.max(), 1e-3)) / 127)


def _as_integers(node: Node, name: str, dtype: str, scale: Any, zero: Any, axis: int) -> Node:
    op: Any = node.op
    old = op.operand(name)
    t = replace(old, dtype=dtype, step=None, name=old.name or f"{node.name}.{name}".encode())
    t = encoded(replace(t, symmetric=dtype == "int8"), scale, zero, axis)
    t = t if t.role else replace(t, data=t.quantize(old.array).tobytes())
    return replace(node, op=op.with_operand(name, dequantized(t, op.version)))


def _kernels(node: Node, weights: Weights, least: Any = 0) -> Node:
    op: Any = node.op
    for name in (name for name in op.names if name in op.stored):
        t, spec = op.stored[name]
        is_table = op.type == "Gather" and len(t.shape) == 2
        if (spec.fan_in or is_table) and len(t.shape) > 1 and t.dtype == "float32":
            x = np.asarray(weights[name])
            scales = np.maximum(_scales(x.T if is_table else x), np.float32(least))
            node = _as_integers(node, name, "int8", scales, 0, 0 if is_table else spec.order[-1])
    return node


def _operands(node: Node, weights: Weights, encodings: Mapping[str, Tensor]) -> Node:
    """The stored operands of an int8 layer."""
    op: Any = node.op
    if isinstance(form(op), forms.Linear):
        unit = encodings[node.inputs[0]].scale
        node = _kernels(
            node, weights, abs(np.asarray(weights.get("bias", 0))) / unit / _LARGEST_BIAS
        )
        scales = unit * np.float32(node.op.operand("weight").scales)  # type: ignore[attr-defined]
        return _as_integers(node, "bias", "int32", scales, 0, 0) if "bias" in weights else node
    for index, (name, t) in enumerate(zip(op.names, op.operands)):
        slot = op.slot(index)
        if isinstance(t, Stored) and t.is_real and not (slot.read or slot.is_setting):
            x = np.asarray(weights[name]) if t.role else t.array
            found = covering(x.min(initial=0), x.max(initial=0))
            node = _as_integers(node, name, "uint8", found.scale, found.zero_point + 128, 0)
    return node
