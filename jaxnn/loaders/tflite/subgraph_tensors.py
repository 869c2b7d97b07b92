"""The tensors of one subgraph, each read when an operator first needs it."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxnn.core import Source, Tensor, unique_keys
from jaxnn.errors import Error, Limit, require
from jaxnn.loaders.tflite import tensors
from jaxnn.loaders.tflite.contents import Contents
from jaxnn.loaders.tflite.rows import OperatorRow, QuantizationRow, TensorRow
from jaxnn.loaders.tflite.tensors import OBJECT_COST


class Stored(NamedTuple):
    """A weight as the file has it."""

    tensor: Tensor
    values: np.ndarray
    buffer: int

    def real(self, order: tuple[int, ...]) -> np.ndarray:
        tensor, values = self.tensor, self.values
        if tensor.quantized:
            wide = values.astype(np.int64 if tensor.bits > 16 else np.int32)
            values = tensor.real(wide - tensor.zero_point)
        return np.array(values.transpose(order), np.float32, order="C")


class SubgraphTensors:
    def __init__(self, contents: Contents, index: int) -> None:
        self._contents, self._subgraph = contents, contents.subgraphs[index]
        self._rows = rows = contents.rows(TensorRow, self._subgraph.tensors, Limit.BLOBS)
        # All of them, before any is unpacked.
        contents.spend(sum(tensors.cost(contents, x, contents.buffer(x.buffer)) for x in rows))
        self.keys = unique_keys(contents.string(row.name) or b"tensor" for row in rows)
        self.stored: dict[int, Stored] = {}
        self._types: dict[int, Tensor] = {}

    def indices(self, place: int, least: int = 0) -> tuple[int, ...]:
        """Only an operator's inputs may be left out, as -1."""
        self._contents.spend(OBJECT_COST * self._contents.length(place))
        indices = self._contents.ints(place)
        if indices and not least <= min(indices) <= max(indices) < len(self._rows):
            raise Error("is damaged: it names a tensor that it lacks")
        return indices

    def names(self, indices: Iterable[int]) -> tuple[str, ...]:
        return tuple(map(self.keys.__getitem__, indices))

    def __getitem__(self, index: int) -> Tensor:
        if index not in self._types:
            try:
                self._types[index] = self._read(index)
            except Error as error:
                raise Error(f"tensor {self.keys[index]!r} {error}") from None
        return self._types[index]

    def declared(self, index: int) -> Tensor:
        """Its type alone, whatever its buffer holds."""
        return tensors.declared(self._contents, self._rows[index], self._scales)

    def _read(self, index: int) -> Tensor:
        row, tensor = self._rows[index], self.declared(index)
        data = self._contents.buffer(row.buffer)
        is_empty = 0 in tensor.shape and tensor.is_numeric and index not in self._given
        if tensor.source is Source.COMPUTED and (data.size or row.sparsity or is_empty):
            tensor, values = tensors.stored(self._contents, row, tensor, data)
            self.stored[index] = Stored(tensor, values, row.buffer)
        return tensor

    @cached_property
    def _given(self) -> set[int]:
        """The tensors that have their values from a caller or from an operator."""
        operators = self._contents.rows(OperatorRow, self._subgraph.operators, Limit.LAYERS)
        outputs = (i for row in operators for i in self.indices(row.outputs))
        return {*self.indices(self._subgraph.inputs), *outputs}

    def _scales(self, index: int) -> np.ndarray:
        place = self._rows[index].quantization
        has_own = place and self._contents.row(QuantizationRow, place).details_type
        require(not has_own and self[index].source is Source.STORED, "lacks its scales")
        self._contents.spend(OBJECT_COST * self.stored[index].values.size)
        return self.stored[index].values

    def mark_scratch(self, index: int) -> None:
        if self[index].source is Source.COMPUTED and index not in self._given:
            self._types[index] = replace(self[index], source=Source.SCRATCH)

    def unpack(self, kind: str, source: int, target: int) -> bool:
        """Folds an operator that only unpacks stored weights into them, and says if it could."""
        if (tensor := self[source]).source is not Source.STORED or not tensor.is_numeric:
            require(kind != "DENSIFY", "is damaged: it densifies a tensor that is not stored")
            return False
        tensor = replace(tensor, dequantized=tensor.dequantized or kind == "DEQUANTIZE")
        self._types[target], self.stored[target] = (
            tensor,
            self.stored[source]._replace(tensor=tensor),
        )
        return True
