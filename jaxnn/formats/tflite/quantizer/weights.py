"""Int8 for an operator's stored operands. The weights stay floats, which round as they are used."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxnn.core import Tensor, Weights
from jaxnn.formats.tflite.quantizer import specification as spec
from jaxnn.quantization.planning import covering

_LARGEST_BIAS = 2**30
"""It leaves room in 32 bits for the sum of products."""
TABLES = {"GATHER": 0, "EMBEDDING_LOOKUP": 1}
_HYBRID = "CONV_2D", "FULLY_CONNECTED"
"""Those whose dynamic-range form XNNPACK runs."""
_MOST_SPREAD = 4
"""With one scale for a whole kernel, the usual channel then loses up to two of its bits."""


def _values(op: Any, weights: Weights, index: int) -> np.ndarray:
    """In the file's order of axes."""
    x = np.asarray(weights[op.stored[index]])
    return x.transpose(np.argsort(op.kernel_axes[index])) if index in op.kernel_axes else x


def _with_encoding(op: Any, weights: Weights, index: int, encoding: Tensor, **changes: Any) -> Any:
    tensor = replace(op.operands[index].with_encoding_of(encoding), axis=encoding.axis, sample=b"")
    values = _values(op, weights, index) / np.float64(tensor.scale)
    info = jnp.iinfo(tensor.dtype)
    integers = (np.rint(values) + tensor.zero_point).clip(info.min, info.max).astype(tensor.dtype)
    stored = Tensor.stored(
        np.asarray(integers), replace(tensor, **{"dequantized": False, **changes})
    )
    return op.with_operand(index, **vars(stored))


def _symmetric(kernel: np.ndarray, axis: int | None, least: Any = 0) -> Tensor:
    largest = np.ravel(abs(kernel).max(tuple(a for a in range(kernel.ndim) if a != axis)))
    # A channel of zeros gets the range of the widest, which leaves it room to be trained.
    scales = np.where(largest > 1e-12, largest, max(largest.max(), 1e-3)) / 127
    scales = np.maximum(scales, least).astype(np.float32)
    return Tensor((), "int8", tuple(scales.tolist()), (0,) * len(scales), axis or 0)


def for_integers(op: Any, weights: Weights, scales: np.ndarray | None = None) -> Any:
    """For an operator on int8 blobs. With `scales`, its kernel has four bits."""
    if op.kind in spec.FILTERS:
        return _filter(op, weights, scales)
    for index in op.stored:
        values = _values(op, weights, index)
        if op.kind in spec.JOINING:
            encoding = op.out
        elif op.kind == "BATCH_MATMUL":
            encoding = _symmetric(values, None)
        else:
            encoding = covering(values.min(initial=0), values.max(initial=0))
        op = _with_encoding(op, weights, index, encoding)
    return op


def _filter(op: Any, weights: Weights, narrow: np.ndarray | None) -> Any:
    x, kernel, bias = op.roles
    unit = np.float32(op.operands[x].scale)
    least = (
        abs(_values(op, weights, bias)).ravel() / (float(unit) * _LARGEST_BIAS)
        if bias in op.stored
        else 0
    )
    encoding = _symmetric(_values(op, weights, kernel), op.kernel_axes[kernel][-1], least)
    if narrow is not None:
        wide = np.maximum(narrow, least if len(narrow) > 1 else np.max(least)).astype(np.float32)
        encoding = Tensor((), "int4", tuple(wide.tolist()), (0,) * len(wide), encoding.axis)
    op = _with_encoding(op, weights, kernel, encoding)
    if bias not in op.stored:
        return op
    scales = tuple((unit * np.array(encoding.scales, np.float32)).tolist())
    return _with_encoding(op, weights, bias, Tensor((), "int32", scales, encoding.zero_points))


def for_floats(op: Any, weights: Weights, *, dynamic: bool) -> Any:
    """The kernels of an operator that goes on taking and giving floats."""
    axes = {index: order[-1] for index, order in op.kernel_axes.items()}
    if op.kind in TABLES:
        axes = {TABLES[op.kind]: 0}
    elif op.kind == "BATCH_MATMUL":
        axes = {1: len(op.operands[1].shape) - 1 - op.adj_y}
    is_hybrid = dynamic and op.kind in _HYBRID
    for index in (index for index in axes if index in op.stored and len(op.ins[index].shape) > 1):
        encoding = _symmetric(kernel := _values(op, weights, index), axes[index])
        if is_hybrid and op.kind == "FULLY_CONNECTED":
            # TFLite 2.14 takes only one scale. If that is too coarse, the product is of floats.
            is_hybrid = max(encoding.scales) <= _MOST_SPREAD * float(np.median(encoding.scales))
            encoding = _symmetric(kernel, None) if is_hybrid else encoding
        op = _with_encoding(op, weights, index, encoding, dequantized=not is_hybrid)
    if is_hybrid and "asymmetric_quantize_inputs" in op.options():
        return replace(op, asymmetric_quantize_inputs=True)
    return op
