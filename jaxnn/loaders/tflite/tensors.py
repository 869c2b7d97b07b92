"""The tensors of a TFLite file, and their stored values."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import tflite

from jaxnn.core import Source, Tensor
from jaxnn.errors import Error, Limit
from jaxnn.loaders.rounding import sampled
from jaxnn.loaders.tflite.schema import TYPES, children, names, vector

MOST_AXES = 8
OBJECT_COST = 64
"""A number that Python handles on its own counts as so many in an array."""


def cost(table: Any, data: np.ndarray) -> int:
    """About how many numbers reading a tensor takes. Others may share what it points to."""
    quantization = table.Quantization()
    encoding = quantization.ScaleLength() + quantization.ZeroPointLength() if quantization else 0
    elements = 0
    if data.size or table.Sparsity():
        elements = abs(math.prod(vector(table, "Shape")[:MOST_AXES].tolist()))
    return elements + OBJECT_COST * encoding + len(table.Name() or b"")


def declared(table: Any) -> Tensor:
    if table.Type() not in TYPES:
        kind = names(tflite.TensorType).get(table.Type(), table.Type())
        raise Error(f"has the type {kind}, which jaxnn does not read")
    shape, signature = vector(table, "Shape"), vector(table, "ShapeSignature")
    if max(len(shape), len(signature)) > MOST_AXES or (shape < 0).any():
        raise Error("has an impossible shape")
    Limit.CELLS.check(math.prod(shape.tolist()))
    tensor = Tensor(
        tuple(shape.tolist()),
        TYPES[table.Type()],
        source=Source.STATE if table.IsVariable() else Source.COMPUTED,
        name=table.Name() or b"",
        signature=tuple(signature.tolist()),
    )
    quantization = table.Quantization()
    if (
        not quantization
        or "int" not in tensor.dtype
        or not (scales := vector(quantization, "Scale")).any()
    ):
        return tensor
    # Some converters give a bias its kernel's axis.
    axis = min(max(quantization.QuantizedDimension(), 0), max(len(shape) - 1, 0))
    if (
        len(scales) not in (1, *tensor.shape[axis : axis + 1])
        or not (np.isfinite(scales) & (scales >= 0)).all()
    ):
        raise Error("has impossible scales")
    zeros = np.resize(vector(quantization, "ZeroPoint"), len(scales))
    if abs(zeros.astype(float)).max() > 2**16:
        raise Error("has an impossible zero point")
    scales = scales.clip(np.finfo(np.float32).tiny * 2**10)  # A dead channel's may be zero.
    return replace(
        tensor, scales=tuple(scales.tolist()), zero_points=tuple(zeros.tolist()), axis=axis
    )


def stored(tensor: Tensor, table: Any, data: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """The tensor as a stored one, and its dense values in their own type."""
    values = data.view(tensor.dtype)
    if sparsity := table.Sparsity():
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
