"""TFLite's quantisation, in which each tensor has a scale and a zero point."""

from jaxnn.core import Op, Quantizer
from jaxnn.errors import Error
from jaxnn.ops.tflite import Operator
from jaxnn.quantization.tflite import ranges, types


class TfliteQuantizer(Quantizer):
    dequantize = staticmethod(types.dequantize)
    calibrate_head = staticmethod(ranges.calibrate_head)

    def is_quantized(self, op: Op) -> bool:
        return isinstance(op, Operator) and any(t.quantized for t in (*op.computed, *op.results))

    def float_op(self, op: Op) -> Op:
        return types.float_op(op, name=b"", sample=b"")

    def check_can_quantize(self) -> None:
        raise Error("is a TFLite model, and int8 is made for ncnn: convert it to a .param first")
