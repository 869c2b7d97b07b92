"""From the int8 to the float form of an ncnn graph."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxnn.core import Builder, Graph, Model, NetWeights, Node, Op, rewrite
from jaxnn.errors import require
from jaxnn.formats.ncnn.quantizer.blobs import is_quantized
from jaxnn.ops.ncnn.basic import Split
from jaxnn.ops.ncnn.int8 import Quantizable, int8_padding
from jaxnn.ops.ncnn.normalization import Scale
from jaxnn.ops.ncnn.quantization import Quantize
from jaxnn.ops.ncnn.slicing import Padding


def float_op(op: Op) -> Op:
    return op.with_int8_mode(0) if isinstance(op, Quantizable) else op


def stored_anew(node: Node, op: Op) -> Node:
    """With an op whose kernel is not stored in the way that the old one was."""
    origin: Any = node.origin
    return replace(node, op=op, origin=origin and replace(origin, storages=()))


def dequantize(graph: Graph, weights: NetWeights, *, rounded: bool = True) -> Model:
    """Every layer in floats, with the kernels that its integers stand for, or those it holds."""
    gains: dict[str, Any] = dict.fromkeys(graph.int8_inputs, 1)  # From a float blob to its int8.

    def in_floats(builder: Builder, node: Node) -> Node:
        op, own = node.op, {key: np.asarray(w) for key, w in weights.get(node.name, {}).items()}
        gain = gains.get(node.inputs[0]) if node.inputs else None
        if node.outputs and node.outputs[0] in graph.int8_blobs:
            gains.update(
                dict.fromkeys(node.outputs, own.get("output_scale", 1 if gain is None else gain))
            )
        if isinstance(op, Quantizable) and op.int8_mode:
            builder.weights[node.name], op = (
                _real_weights(op, own, gain, rounded),
                op.with_int8_mode(0),
            )
            if value := getattr(op, "pad_value", 0):
                value = int8_padding(value) / (own["input_scale"] if gain is None else gain)
                op = op.edited(pad_value=np.float32(value).item())
            return stored_anew(node, op)
        if isinstance(op, Padding) and gain is not None:
            op = op.edited(value=np.float32(int8_padding(op.value) / gain).item())
        elif isinstance(op, Quantize) and op.scale_data_size > 1:
            op = Scale.of(scale_data_size=op.scale_data_size)
        elif isinstance(op, Quantize):
            gains[node.outputs[0]], op = own["scale"], Split.of()
        require(not is_quantized(op), f"{node} has no float form")
        return replace(node, op=op)

    return rewrite(graph, weights, in_floats, int8_inputs=frozenset())


def _real_weights(op: Quantizable, own: dict[str, Any], gain: Any, rounded: bool) -> dict[str, Any]:
    real = dict(own)
    for spec in op.weights():
        if how := spec.quantization:
            kernel, scale = own[spec.name], own[how.scale]
            if rounded:
                kernel = how.integers(kernel, scale) / how.factor(scale, spec.shape)
            kernel = kernel * how.spread(np.isfinite(scale) & (scale != 0), spec.shape)
            if (factors := own.get(f"{spec.name}_input_scale")) is not None:
                kernel = kernel * factors[:, None]
            real[spec.name] = kernel * (1 if gain is None else gain / own.get("input_scale", 1))
    return {spec.name: real[spec.name] for spec in float_op(op).weights()}
