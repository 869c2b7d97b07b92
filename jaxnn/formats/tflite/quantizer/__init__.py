"""TFLite's quantisation, in which each tensor has a scale and a zero point."""

from jaxnn.core import Graph, Op, QuantizationOptions, Quantizer
from jaxnn.errors import require
from jaxnn.formats.tflite.quantizer import conversion, pixels, ranges, specification, types
from jaxnn.ops.tflite import Operator


class TfliteQuantizer(Quantizer[Graph]):
    dequantize = staticmethod(types.dequantize)
    calibrate_head = staticmethod(ranges.calibrate_head)
    blob_scales = staticmethod(ranges.blob_scales)
    with_blob_scales = staticmethod(ranges.with_blob_scales)
    tie_scales = staticmethod(ranges.tied)
    needs_baking = staticmethod(pixels.needs_baking)
    separate = staticmethod(types.separate)
    float_op = staticmethod(types.plain_op)
    rule = staticmethod(specification.rule)
    quantize = staticmethod(conversion.quantize)

    def is_quantized(self, op: Op) -> bool:
        return isinstance(op, Operator) and any(t.quantized for t in (*op.computed, *op.results))

    def rounds(self, op: Op) -> bool:
        if not isinstance(op, Operator) or op.num_outputs != 1 or (op.only_moves and not op.stored):
            return False
        return op.out.is_real and any(t and t.quantized for t in (*op.operands, op.out))

    def can_keep_float(self, op: Op) -> bool:
        return True

    def check_options(self, options: QuantizationOptions) -> None:
        require(not options.table, "is a TFLite model, and tables of scales are for ncnn only")
        is_full = options.scheme in ("int8", "int4")
        require(
            is_full or options.io_type == "float32",
            "has integer inputs only with the schemes 'int8' and 'int4'",
        )
