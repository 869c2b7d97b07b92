"""What LiteRT's specification of int8 asks of each operator's scales."""

import numpy as np

from jaxnn.core import Tensor


def _kinds(names: str) -> frozenset[str]:
    return frozenset(names.split())


def int8(scale: float, zero_point: int) -> Tensor:
    return Tensor((), "int8", (float(np.float32(scale)),), (zero_point,))


def covering(low: float, high: float) -> Tensor:
    """The encoding of a range, widened to 0, which must be exact."""
    low, high = min(low, 0), max(high, 0)
    scale = (high - low) / 255 if high - low > 1e-12 else 1 / 255
    return int8(scale, int(np.clip(round(-128 - low / scale), -128, 127)))


FILTERS = _kinds("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV")
"""Their kernels are symmetric, with a scale for each output channel."""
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
KINDS = RESCALING | KEEPING | JOINING | READING | set(FIXED)
