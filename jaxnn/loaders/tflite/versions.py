"""The version of each operator, by which a runtime that lacks a kernel for it refuses the file.

The numbers are those that TFLite's converter gives, for the types and the options that jaxnn
itself can give to an operator. One that keeps its types also keeps the version that it had.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jaxnn.core import Tensor

Operands = Sequence[Any]
"""A `Tensor` with its shape, or None, for each."""

_BY_TYPE: dict[tuple[str, int], str] = {
    ("int8", 2): (
        "ABS ADD ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND CONCATENATION "
        "DEPTH_TO_SPACE DEQUANTIZE EQUAL EXP GATHER GELU GREATER GREATER_EQUAL L2_NORMALIZATION "
        "LESS LESS_EQUAL LOG LOGISTIC LOG_SOFTMAX MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL "
        "NOT_EQUAL PACK PAD PADV2 REDUCE_MAX REDUCE_MIN REDUCE_PROD RELU RELU6 RESIZE_BILINEAR "
        "RESIZE_NEAREST_NEIGHBOR RSQRT SLICE SOFTMAX SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT "
        "SPLIT_V SQRT SQUARED_DIFFERENCE STRIDED_SLICE SUB SUM TANH TOPK_V2 TRANSPOSE "
        "TRANSPOSE_CONV UNPACK"
    ),
    ("int8", 3): "BROADCAST_TO CONV_2D DEPTHWISE_CONV_2D FLOOR_DIV REVERSE_V2 TILE",
    ("int8", 4): "FULLY_CONNECTED",
    ("uint8", 2): "ABS GELU RELU UNPACK",
    ("int16", 3): "DEQUANTIZE",
    ("int32", 2): "SIGN",
    ("int32", 3): "SPLIT",
    ("int32", 5): "ABS",
    ("int64", 4): "ADD SUB",
    ("int64", 5): "MUL",
    ("bool", 2): "REVERSE_V2",
    ("bool", 3): "ARG_MAX ARG_MIN GATHER STRIDED_SLICE TRANSPOSE UNPACK",
    ("bool", 5): "GATHER_ND PAD PADV2",
    ("float16", 3): "DEQUANTIZE",
    ("float32", 2): "FLOOR_DIV",
    ("int4", 6): "DEQUANTIZE",
    ("int2", 7): "DEQUANTIZE",
    ("uint4", 8): "DEQUANTIZE",
}
"""For the type of an operator's data and a version, the operators that need it."""
_OF_TYPE = {(kind, t): n for (t, n), kinds in _BY_TYPE.items() for kind in kinds.split()}
_DATA = {"SPLIT": 1, "TRANSPOSE_CONV": 2}
"""Where the data are not the first operand."""
_OF_FIVE_AXES = {"PAD": 4, "PADV2": 4, "SELECT": 3, "SLICE": 5, "STRIDED_SLICE": 4, "TRANSPOSE": 4}
_BROADCASTING_FIVE_AXES = {"DIV": 2, "MAXIMUM": 3, "MINIMUM": 3, "SUB": 3}
_CASTS = {"uint32": 2, "int8": 3, "uint16": 4, "float16": 5, "float64": 5, "bfloat16": 7}


def _is_hybrid(x: Operands) -> bool:
    return not x[0].quantized and x[1].quantized and not x[1].dequantized


def _has_int4(x: Operands) -> bool:
    return x[1].dtype == "int4" and not x[1].dequantized


def _has_scales(tensor: Tensor) -> bool:
    return len(tensor.scales) > 1


_FEATURES: dict[str, Callable[[Any, Operands], dict[int, Any]]] = {
    "BATCH_TO_SPACE_ND": lambda _, x: {3: len(x[0].shape) == 3},
    "BROADCAST_TO": lambda *_: {2: True},
    "CAST": lambda op, x: {_CASTS.get(t.dtype, 1): True for t in (x[0], op.out)},
    "CONV_2D": lambda _, x: {
        2: _is_hybrid(x),
        5: _is_hybrid(x) and _has_scales(x[1]),
        6: x[0].shape[3:] > x[1].shape[3:] > (),  # It has groups.
        7: _has_int4(x),
    },
    "DEPTHWISE_CONV_2D": lambda op, x: {
        2: max(op.dilation) > 1,
        4: _is_hybrid(x),
        6: _is_hybrid(x) and _has_scales(x[1]),
        7: _has_int4(x),
    },
    "FULLY_CONNECTED": lambda op, x: {
        3: _is_hybrid(x),
        5: op.keep_num_dims,
        6: len(x) == 2,
        9: _is_hybrid(x) and op.asymmetric_quantize_inputs,
        10: _has_int4(x),
        12: _is_hybrid(x) and _has_scales(x[1]),
    },
    "GATHER": lambda op, _: {5: op.batch_dims},
    "MUL": lambda op, x: {
        3: all(t.quantized for t in (*x, op.out))
        and x[0].scales[0] * x[1].scales[0] >= op.out.scales[0]
    },
    "QUANTIZE": lambda op, _: {2: op.out.dtype == "int16", 3: _has_scales(op.out)},
    "RESIZE_BILINEAR": lambda op, _: {3: op.half_pixel_centers},
    "RESIZE_NEAREST_NEIGHBOR": lambda op, _: {3: op.half_pixel_centers or op.align_corners},
    "SPACE_TO_BATCH_ND": lambda _, x: {3: len(x[0].shape) == 3},
    "STRIDED_SLICE": lambda op, _: {6: op.ellipsis_mask or op.new_axis_mask, 8: op.offset},
    "TRANSPOSE": lambda _, x: {6: len(x[0].shape) > 5, 8: len(x[0].shape) > 6},
    "TRANSPOSE_CONV": lambda op, x: {3: len(x) > 3 and x[3], 4: op.fused_activation_function},
}
"""From an operator to whether it needs each of some versions."""


def of_dequantizing(tensor: Tensor) -> int:
    is_by_channel = tensor.dtype == "int8" and _has_scales(tensor)
    return 5 if is_by_channel else _OF_TYPE.get(("DEQUANTIZE", tensor.dtype), 1)


def least(op: Any, operands: Operands) -> int:
    data = _DATA.get(kind := op.kind, 0)
    if op.unsupported or len(operands) <= data or not operands[data]:
        return 1
    if kind == "DEQUANTIZE":
        return of_dequantizing(operands[0])
    x, shapes = operands[data], {t.shape for t in operands if t}
    needs = _FEATURES[kind](op, operands) if kind in _FEATURES else {}
    broadcasts = len(shapes) > 1 and max(map(len, shapes)) > 4
    return max(
        1 if x.dequantized else _OF_TYPE.get((kind, x.dtype), 1),
        _OF_FIVE_AXES.get(kind, 1) if len(x.shape) > 4 else 1,
        _BROADCASTING_FIVE_AXES.get(kind, 1) if broadcasts else 1,
        *(version for version, is_needed in needs.items() if is_needed),
    )


def basis(op: Any, operands: Operands) -> Hashable:
    """While this stays as it was read, the file's own version holds, whatever the reason for it."""
    tensors = (t for t in (*operands, *op.results) if t)
    types = tuple("float32" if t.dequantized else t.dtype for t in tensors)
    return types, least(op, operands)
