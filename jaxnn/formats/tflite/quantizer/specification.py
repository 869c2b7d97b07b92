"""What LiteRT's specification of int8 asks of each operator's scales."""

from typing import Any

from jaxnn.core import Int8Rule
from jaxnn.quantization.planning import int8


def _kinds(names: str) -> frozenset[str]:
    return frozenset(names.split())


FILTERS = _kinds("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV")
"""Their kernels are symmetric, with a scale for each output channel."""
INT4 = {"CONV_2D": True, "DEPTHWISE_CONV_2D": True, "FULLY_CONNECTED": False}
"""Those that take a kernel of four bits, and whether TFLite Micro then takes several scales."""
RESCALING = FILTERS | _kinds(
    "ABS ADD BATCH_MATMUL GELU HARD_SWISH LEAKY_RELU MEAN MUL PRELU RELU RELU6 RELU_N1_TO_1 SUB SUM"
)
"""Their output has a range of its own."""
KEEPING = _kinds(
    "AVERAGE_POOL_2D BATCH_TO_SPACE_ND DEPTH_TO_SPACE EXPAND_DIMS GATHER MAX_POOL_2D MIRROR_PAD "
    "PAD REDUCE_MAX REDUCE_MIN RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SLICE "
    "SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TRANSPOSE UNPACK"
)
"""Their outputs have the encoding of their one input."""
JOINING = _kinds("CONCATENATION MAXIMUM MINIMUM PACK PADV2")
"""All their inputs have the encoding of their output."""
FIXED = {
    "L2_NORMALIZATION": int8(1 / 128, 0),
    "LOG_SOFTMAX": int8(16 / 256, 127),
    "LOGISTIC": int8(1 / 256, -128),
    "SOFTMAX": int8(1 / 256, -128),
    "TANH": int8(1 / 128, 0),
}
"""The encoding that is prescribed for their output."""
READING = _kinds("ARG_MAX ARG_MIN SHAPE")
"""They take int8, and give plain integers."""
_OUTPUTS: dict[str, Any] = {
    **dict.fromkeys(RESCALING, "own"),
    **dict.fromkeys(KEEPING, "kept"),
    **dict.fromkeys(JOINING, "joined"),
    **dict.fromkeys(READING),
    **FIXED,
}


def rule(op: Any) -> Int8Rule | None:
    if op.kind not in _OUTPUTS or op.unsupported:
        return None
    if op.kind in FILTERS:
        x, kernel, bias = op.roles
        is_bias_computed = op.operand(bias) and bias not in op.stored
        if x in op.stored or kernel not in op.stored or is_bias_computed:
            return None
    has_kernel = op.kind in FILTERS or (op.kind == "BATCH_MATMUL" and bool(op.stored))
    return Int8Rule(_OUTPUTS[op.kind], has_kernel)
