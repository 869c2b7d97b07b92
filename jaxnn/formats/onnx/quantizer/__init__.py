"""ONNX's quantisation. It reads QDQ, QLinear and dynamic files, and writes QDQ."""

from dataclasses import replace
from typing import Any

from jaxnn.core import Graph, Op, QuantizationOptions, Quantizer, Tensor
from jaxnn.errors import require
from jaxnn.formats.onnx.quantizer import conversion, floats, ranges
from jaxnn.ops.onnx.operators import Operator


class OnnxQuantizer(Quantizer[Graph]):
    dequantize = staticmethod(floats.dequantize)
    int8_blobs = staticmethod(floats.int8_blobs)
    calibrate_head = staticmethod(ranges.calibrate_head)
    separate = staticmethod(ranges.separate)
    quantize = staticmethod(conversion.quantize)
    rule = staticmethod(conversion.rule)

    def is_quantized(self, op: Op) -> bool:
        """Also a float operator that the runtime fuses with the DequantizeLinears before it."""
        if not isinstance(op, Operator):
            return False
        reals = [t for t in op.computed if t.is_real]
        gives_reals = any(t and t.is_real for t in op.results)  # A Shape reads no values.
        is_fused = reals and gives_reals and all(t.dequantized for t in reals)
        is_fused = is_fused and all(t.quantized for t, spec in op.stored.values() if spec.fan_in)
        return bool(is_fused) or floats.quantizes(op)

    def rounds(self, op: Op) -> bool:
        stored = getattr(op, "operands", ())
        return self.is_quantized(op) or any(t and t.quantized for t in stored)

    def can_keep_float(self, op: Op) -> bool:
        return True

    def float_op(self, op: Any) -> Op:
        """Only without names and shapes, since on floats it would take other inputs."""
        if not isinstance(op, Operator):
            return op
        nameless: Any = {"name": b"", "place": None}
        operands = (replace(t, **nameless) if hasattr(t, "place") else t for t in op.operands)  # type: ignore[type-var]
        results = tuple(t and Tensor((), t.dtype) for t in op.results)
        return replace(op, operands=tuple(operands), results=results)

    def check_options(self, options: QuantizationOptions) -> None:
        require(not options.table, "is an ONNX model, and tables of scales are for ncnn only")
        require(options.scheme != "dynamic", "takes the schemes 'int8', 'int4' and 'weights'")
        require(options.io_type == "float32", "is an ONNX model, whose inputs stay in float32")
