"""The tensors of a TFLite file, and their stored values."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tflite

from jaxnn.core import Source, Tensor
from jaxnn.errors import Error, Limit, require
from jaxnn.loaders.rounding import sampled
from jaxnn.loaders.tflite.rows import BlockwiseRow, QuantizationRow, Rows, TensorRow
from jaxnn.loaders.tflite.schema import TYPES, children, names, vector

MOST_AXES = 8
OBJECT_COST = 64
"""A number that Python handles on its own counts as so many in an array."""
BLOCKWISE = 2
"""Its place in the schema's union `QuantizationDetails`."""
_LEAST_SCALE = np.finfo(np.float32).tiny * 2**10
"""A dead channel's scale may be zero."""


def cost(file: Rows, row: TensorRow, data: np.ndarray) -> int:
    """About how many numbers reading a tensor takes. Others may share what it points to."""
    total = file.length(row.name)
    if row.quantization:
        encoding = file.row(QuantizationRow, row.quantization)
        total += OBJECT_COST * (file.length(encoding.scale) + file.length(encoding.zero_point))
    if (data.size or row.sparsity) and file.length(row.shape) <= MOST_AXES:
        total += abs(math.prod(file.ints(row.shape)))
    return total


def declared(file: Rows, row: TensorRow, stored_at: Callable[[int], np.ndarray]) -> Tensor:
    """`stored_at` gives the values of another tensor, which may hold the scales of this one."""
    if row.type not in TYPES:
        kind = names(tflite.TensorType).get(row.type, row.type)
        raise Error(f"has the type {kind}, which jaxnn does not read")
    has_few = max(file.length(row.shape), file.length(row.shape_signature)) <= MOST_AXES
    if not has_few or min(shape := file.ints(row.shape), default=0) < 0:
        raise Error("has an impossible shape")
    Limit.CELLS.check(math.prod(shape))
    tensor = Tensor(
        shape,
        TYPES[row.type],
        source=Source.STATE if row.is_variable else Source.COMPUTED,
        name=file.string(row.name),
        signature=file.ints(row.shape_signature),
    )
    if not row.quantization or "int" not in tensor.dtype:
        return tensor
    if (encoding := file.row(QuantizationRow, row.quantization)).details_type:
        is_known = encoding.details_type == BLOCKWISE and encoding.details
        require(is_known, "is quantised in a way that jaxnn does not read")
        return _blockwise(tensor, file.row(BlockwiseRow, encoding.details), stored_at)
    if not (scales := file.array(encoding.scale, np.float32)).any():
        return tensor
    # Some converters give a bias its kernel's axis.
    axis = min(max(encoding.quantized_dimension, 0), max(len(shape) - 1, 0))
    is_valid = 0 <= scales.min() <= scales.max() < np.inf
    if not is_valid or len(scales) not in (1, *shape[axis : axis + 1]):
        raise Error("has impossible scales")
    zeros = file.array(encoding.zero_point, np.int64)
    zeros = (zeros if len(zeros) == len(scales) else np.resize(zeros, len(scales))).tolist()
    if max(map(abs, zeros)) > 2**16:
        raise Error("has an impossible zero point")
    scales = np.maximum(scales, _LEAST_SCALE)
    return replace(tensor, scales=tuple(scales.tolist()), zero_points=tuple(zeros), axis=axis)


def _blockwise(tensor: Tensor, row: BlockwiseRow, stored_at: Callable[[int], np.ndarray]) -> Tensor:
    scales_at, zeros_at, size = row
    fits = len(tensor.shape) == 2 and size > 0 and tensor.shape[1] % size == 0
    require(fits and scales_at >= 0, f"has blocks of {size}, which do not fit its shape")
    scales = stored_at(scales_at).astype(np.float32).ravel()
    is_valid = (np.isfinite(scales) & (scales >= 0)).all()
    require(is_valid and scales.size * size == math.prod(tensor.shape), "has impossible scales")
    require(zeros_at < 0 or not stored_at(zeros_at).any(), "has blocks with zero points")
    scales = scales.clip(_LEAST_SCALE)
    return replace(tensor, scales=tuple(scales.tolist()), zero_points=(0,), block_size=size)


def _unpacked(data: np.ndarray, tensor: Tensor) -> np.ndarray:
    """Integers of fewer than 8 bits share a byte, the first in its lowest bits."""
    shifts, count = np.arange(0, 8, tensor.bits, dtype=np.uint8), math.prod(tensor.shape)
    require(
        data.size == -(-count // len(shifts)), f"holds too much or too little for {tensor.shape}"
    )
    return ((data[:, None] >> shifts) & (2**tensor.bits - 1)).ravel()[:count].view(tensor.dtype)


def packed(values: np.ndarray, tensor: Tensor) -> bytes:
    """The bytes of a stored tensor."""
    values = np.asarray(values).astype(tensor.dtype)
    if tensor.bits >= 8:
        return values.tobytes()
    shifts = np.arange(0, 8, tensor.bits, dtype=np.uint8)
    fields = np.pad(
        values.ravel().view(np.uint8) & (2**tensor.bits - 1), (0, -values.size % len(shifts))
    )
    return (fields.reshape(-1, len(shifts)) << shifts).sum(1, np.uint8).tobytes()


def stored(
    file: Rows, row: TensorRow, tensor: Tensor, data: np.ndarray
) -> tuple[Tensor, np.ndarray]:
    """The tensor as a stored one, and its dense values in their own type."""
    if not tensor.is_numeric:
        return replace(tensor, source=Source.STORED, data=data.tobytes()), data
    values = data.view(tensor.dtype) if tensor.bits >= 8 else _unpacked(data, tensor)
    if row.sparsity:
        (sparsity := tflite.SparsityParameters()).Init(file.data, row.sparsity)
        values = _densified(values, sparsity, tensor.shape)
    if values.size != math.prod(tensor.shape):
        raise Error(f"holds {values.size} values, but has the shape {tensor.shape}")
    tensor = Tensor.stored(values, tensor)
    if tensor.dtype == "float16":
        tensor = replace(tensor, sample=sampled(values).tobytes())
    return tensor, values.reshape(tensor.shape)


def _densified(values: np.ndarray, sparsity: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Each level is dense, or lists which children each parent has. The last ones may be blocks."""
    order, blocked = (vector(sparsity, field).tolist() for field in ("TraversalOrder", "BlockMap"))
    if len(blocked) > len(shape) or sorted(order) != list(range(len(shape) + len(blocked))):
        raise Error("has sparse axes that do not fit its shape")
    levels = children(sparsity, "DimMetadata")
    blocks = [levels[order.index(len(shape) + i)].DenseSize() for i in range(len(blocked))]
    outer = [
        n // blocks[blocked.index(axis)] if axis in blocked else n for axis, n in enumerate(shape)
    ]
    sizes = [[*outer, *blocks][axis] for axis in order]
    if math.prod(sizes) != math.prod(shape) or min(sizes) < 1:
        raise Error("has sparse blocks that do not fit its shape")
    places = np.zeros(1, np.int64)
    for level, size in zip(levels, sizes, strict=True):
        if level.Format() == tflite.DimensionType.DENSE:
            places = (places[:, None] * size + np.arange(size)).ravel()
            continue
        segments = _indices(level.ArraySegmentsType(), level.ArraySegments())
        indices = _indices(level.ArrayIndicesType(), level.ArrayIndices())
        covered = segments[0] == 0 and segments[-1] == len(indices) <= len(places) * size
        if not covered or ((indices < 0) | (indices >= size)).any():
            raise Error("has damaged sparse indices")
        places = np.repeat(places, np.diff(segments)) * size + indices
    dense = np.zeros(math.prod(sizes), values.dtype)
    dense[places] = values
    pairs = (
        [axis, len(shape) + blocked.index(axis)] if axis in blocked else [axis]
        for axis in range(len(shape))
    )
    return (
        dense.reshape(sizes)
        .transpose([order.index(axis) for pair in pairs for axis in pair])
        .ravel()
    )


def _indices(kind: int, raw: Any) -> np.ndarray:
    (table := getattr(tflite, names(tflite.SparseIndexVector)[kind])()).Init(raw.Bytes, raw.Pos)
    return vector(table, "Values").astype(np.int64)
