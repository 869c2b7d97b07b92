"""TFLite Micro's reference kernels: which there are, what they take, and the memory they ask for.

Sizes are those of a build with 64-bit pointers. Each `op` here has the shapes of its tensors.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxnn.core import Source, Tensor

ALIGNMENT = 16
_F, _Q = "float32", "float32 int8"
_W = f"{_Q} int16"
_I = f"{_W} int32"


class Kernel(NamedTuple):
    types: str
    """Those that its data may have. It takes any if there are none."""
    bytes: int
    """Its options and its own record, with their padding."""
    axes: int = 6


_ROWS: list[Any] = [
    ("ABS RSQRT RELU PRELU", _W, 32),
    ("ADD SUB", _I, 72),
    ("ADD_N CUMSUM LOG_SOFTMAX HARD_SWISH", _Q, 64),
    ("ARG_MAX ARG_MIN BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND", _Q, 16),
    ("ASSIGN_VARIABLE", "", 16),
    ("READ_VARIABLE BROADCAST_ARGS", "", 0),
    ("AVERAGE_POOL_2D MAX_POOL_2D", _W, 72),
    ("BATCH_MATMUL", _W, 104, 5),
    ("BROADCAST_TO", "", 0, 5),
    ("CALL_ONCE IF WHILE", "", 24),
    ("CAST", f"{_I} uint32 bool", 8),
    ("CEIL COS EXP FLOOR FLOOR_DIV FLOOR_MOD LOG NEG ROUND SIN SQRT SQUARE", _F, 0),
    ("CIRCULAR_BUFFER", "int8", 16),
    ("CONCATENATION", f"{_I} int64 bool", 88),
    ("CONV_2D DEPTHWISE_CONV_2D", _W, 112),
    ("DEPTH_TO_SPACE SPACE_TO_DEPTH GATHER GATHER_ND EMBEDDING_LOOKUP MIRROR_PAD", _Q, 48),
    ("DEQUANTIZE", "int8 int16 uint8", 32),
    ("DIV", f"{_Q} int32", 40),
    ("DYNAMIC_UPDATE_SLICE", _I, 0),
    ("ELU", _Q, 256),
    ("EQUAL NOT_EQUAL", f"{_Q} int32 int64 bool", 32),
    ("EXPAND_DIMS", _W, 0),
    ("FILL", f"{_Q} int32", 0),
    ("FULLY_CONNECTED TRANSPOSE_CONV", _W, 120),
    ("GREATER", f"{_I} int64", 32),
    ("GREATER_EQUAL LESS LESS_EQUAL", f"{_Q} int32 int64", 32),
    ("L2_NORMALIZATION", _Q, 24, 4),
    ("L2_POOL_2D", _F, 72),
    ("LEAKY_RELU", _W, 40),
    ("LOGICAL_AND LOGICAL_NOT LOGICAL_OR", "bool", 0),
    ("LOGISTIC RELU6 SELECT_V2 TANH", _W, 16),
    ("MAXIMUM MINIMUM PACK", f"{_I} int64", 8),
    ("MEAN SUM", _W, 56),
    ("MUL", _I, 56),
    ("PAD PADV2", _I, 64, 5),
    ("QUANTIZE", f"{_I} uint8", 32),
    ("REDUCE_ALL", "bool", 56),
    ("REDUCE_MAX REDUCE_MIN", _Q, 56),
    ("RESHAPE SQUEEZE", "", 40),
    ("RESIZE_BILINEAR", _Q, 8),
    ("RESIZE_NEAREST_NEIGHBOR", _W, 8),
    ("REVERSE_V2 SHAPE", "", 8),
    ("SLICE", f"{_I} bool", 0, 5),
    ("SOFTMAX", _W, 88),
    ("SPLIT SPLIT_V UNPACK", _I, 8),
    ("SQUARED_DIFFERENCE", _I, 112),
    ("STRIDED_SLICE", f"{_I} bool", 120, 4),
    ("SVDF", _Q, 64),
    ("TFLite_Detection_PostProcess", _F, 112),
    ("TRANSPOSE", _W, 0, 5),
    ("UNIDIRECTIONAL_SEQUENCE_LSTM", _W, 704),
    ("VAR_HANDLE", "", 32),
    ("ZEROS_LIKE", f"{_Q} int32 int64", 0),
]
KERNELS = {kind: Kernel(*row) for kinds, *row in _ROWS for kind in kinds.split()}
UNMEASURED = {"ethos-u": "EthosU", "TFLM_DECODE": "Decode"} | {
    f"Signal{name}": name
    for name in [
        *("Delay", "Energy", "FftAutoScale", "FilterBank", "FilterBankLog", "FilterBankSquareRoot"),
        *("FilterBankSpectralSubtraction", "Framer", "Irfft", "OverlapAdd", "PCAN", "Rfft"),
        *("Stacker", "Window"),
    ]
}
"""The custom operators that it has, but whose memory is not known here, and its names for them."""
_DATA = {"SPLIT": 1, "TRANSPOSE_CONV": 2, "SELECT_V2": 1, "FILL": 1, "EMBEDDING_LOOKUP": 1}
"""Where the data are not the first operand."""
_CONVOLUTIONS = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": -1, "TRANSPOSE_CONV": 0}
"""Where the kernel of each has its output channels."""
_TAKE_INT4 = "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"
_REDUCTIONS = "MEAN", "SUM", "REDUCE_ALL", "REDUCE_MAX", "REDUCE_MIN"
_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
_LSTM_CELL, _LSTM_EXTRAS = 19, (9, 10, 11, 16, 17, 20, 21, 22, 23)
_WEIGHTED = *_CONVOLUTIONS, "FULLY_CONNECTED", "BATCH_MATMUL", "PRELU", "SVDF", _LSTM
_IGNORED_OPTIONS = "ellipsis_mask", "new_axis_mask", "offset", "weights_format"
_MOST_JOINED = 10
_STORED = {
    **dict.fromkeys(["FILL", "SPLIT"], (0,)),
    **dict.fromkeys(["BROADCAST_TO", "EXPAND_DIMS", "PAD", "PADV2", "TRANSPOSE"], (1,)),
    **dict.fromkeys(["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"], (1,)),
    "SPLIT_V": (2,),
    "STRIDED_SLICE": (1, 2, 3),
}
"""The sizes and axes that may not be computed."""
_CONVERSIONS = {
    "float32": "int8 int16",
    "int32": "int8 int16",
    "int16": "int8 int16 int32",
    "int8": "int8 int16 int32 uint8",
    "uint8": "int8",
}


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def size(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * (-(-tensor.bits // 8) or 4)


def lacks(op: Any) -> str | None:
    """What to call the kernel that the operator needs, if there is none."""
    if not (kernel := KERNELS.get(kind := op.kind)):
        return None if kind in UNMEASURED else kind
    if not (x := op.operand(_DATA.get(kind, 0))):
        return None
    if kernel.types and x.dtype not in kernel.types.split():
        return f"{kind} of {x.dtype}"
    if (axes := max(len(t.shape) for t in (x, *op.results))) > kernel.axes:
        return f"{kind} of {axes} axes"
    variants = () if op.unsupported else _missing_variants(op, x)
    return next((f"{kind} {variant}" for variant in variants), None)


def _missing_variants(op: Any, x: Tensor) -> Iterator[str]:
    kind = op.kind
    if kind in _WEIGHTED and (weight := op.operand(1)):
        fitting = {
            "int8": "int8 int4" if kind in _TAKE_INT4 else "int8",
            "int16": "int16" if kind == "BATCH_MATMUL" else "int8",
        }
        if weight.dtype not in fitting.get(x.dtype, x.dtype).split():
            yield f"of {x.dtype} with {weight.dtype} weights"
        if weight.block_size:
            yield "with scales by block"
        if kind == "FULLY_CONNECTED" and weight.bits < 8 and len(weight.scales) > 1:
            yield f"with {weight.dtype} weights and scales by channel"
    if any(op.operands[index].source is Source.COMPUTED for index in _STORED.get(kind, ())):
        yield "with sizes or axes that are computed"
    if kind == "CONCATENATION" and len(op.operands) > _MOST_JOINED:
        yield f"of more than {_MOST_JOINED} inputs"
    if kind in ("CONCATENATION", "L2_NORMALIZATION") and op.bounds != (-math.inf, math.inf):
        yield "with an activation"
    if kind == "REVERSE_V2" and op.ins[1].data:
        axes = op.ins[1].values % max(len(x.shape), 1)
        if axes.max() - axes.min() >= axes.size:
            yield "of axes that are not neighbours"
    if kind == "DEQUANTIZE" and len(x.scales) > 1:
        yield "with scales by channel"
    results = {"QUANTIZE": _CONVERSIONS.get(x.dtype), "CAST": KERNELS["CAST"].types}
    results |= dict.fromkeys(["ARG_MAX", "ARG_MIN"], "int32")
    if (types := results.get(kind)) and op.out.dtype not in types.split():
        yield f"from {x.dtype} to {op.out.dtype}"
    if kind in ("GATHER", "GATHER_ND") and op.ins[1].dtype != "int32":
        yield f"with {op.ins[1].dtype} indices"
    if kind == "STRIDED_SLICE" and op.ins[1].shape != (len(x.shape),):
        yield "with fewer indices than axes"
    if kind == _LSTM and (not op.operand(1) or any(map(op.operand, _LSTM_EXTRAS))):
        yield "with peepholes, a projection, normalisation or coupled gates"
    yield from (f"with {name}" for name in _IGNORED_OPTIONS if getattr(op, name, 0))


def _checked_kind(op: Any) -> str:
    """An operator that jaxnn cannot run may lack the operands that one of its kind has."""
    return "" if op.unsupported else op.kind


def kept(op: Any) -> list[int]:
    """The buffers that the operator keeps for good, besides its record."""
    kind, x = _checked_kind(op), op.operands
    if kind in _CONVOLUTIONS:  # A multiplier and a shift for each channel, even in floats.
        return [4 * x[1].shape[_CONVOLUTIONS[kind]]] * 2
    if kind == "FULLY_CONNECTED" and len(x[1].scales) > 1:
        return [4 * x[1].shape[0]] * 2
    if kind == "BATCH_MATMUL":
        transposed = [t for t, needed in zip(x, (op.adj_x, not op.adj_y)) if needed]
        return [n for t in transposed for n in (24, 4 + 4 * len(t.shape), size(t))]
    return [1026, 1026] if kind == "SOFTMAX" and x[0].dtype == "int16" else []


def scratch(op: Any) -> list[int]:
    """The buffers that the operator needs only while it runs."""
    kind, x = _checked_kind(op), op.operands
    if kind in _TAKE_INT4 and x[1].bits < 8:  # It unpacks the weights on every call.
        return [size(x[1])]
    if kind in _REDUCTIONS:
        sums = [4 * math.prod(op.out.shape)] if kind in ("MEAN", "SUM") and x[0].quantized else []
        return [*sums, 4 * len(x[0].shape), 4 * math.prod(x[1].shape)]
    match kind:
        case "ADD_N":
            return [8 * len(x)]
        case "MIRROR_PAD":
            return [4 * len(x[0].shape)] * 2
        case "TRANSPOSE_CONV" if op.out.quantized:
            bias = op.operand(3)
            return [4 * size(t) for t in (bias if bias and bias.bits == 16 else None, op.out) if t]
        case "SVDF":
            filters = 4 * math.prod(x[0].shape[:1] + x[1].shape[:1])
            return [filters, 4 * math.prod(op.out.shape)] if x[0].quantized else [filters]
        case "UNIDIRECTIONAL_SEQUENCE_LSTM":
            return [size(op.operand(_LSTM_CELL) or op.out)] * 4
        case "TFLite_Detection_PostProcess":
            boxes, classes = math.prod(x[1].shape[:-1]), math.prod(x[1].shape[-1:])
            most = op.max_detections
            last = max(op.num_classes, most), min(boxes, most)
            return [boxes, *(4 * boxes * n for n in (4, classes, 1, 1, most, most, 1, most, *last))]
    return []


def described(tensor: Tensor) -> int:
    """The full record of a tensor, which holds its zero points."""
    return 64 + (32 + 8 * (len(tensor.scales) // 2) if tensor.quantized else 0)


def inspected(op: Any) -> int:
    """The most that the records take which the operator looks at while it is prepared."""
    tensors = [t for t in (*op.operands, *op.results) if t and not t.variable]
    if op.kind in (*_CONVOLUTIONS, *_REDUCTIONS):  # They look twice at all but a bias.
        tensors += [t for t in tensors if not (t.quantized and t.bits > 16)]
    elif op.kind in ("CONCATENATION", "TANH"):
        tensors.append(tensors[0])
    return sum(map(described, tensors))
