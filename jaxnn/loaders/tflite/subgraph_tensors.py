"""The tensors of one subgraph, each read when an operator first needs it."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnn.core import Source, Tensor, unique_keys
from jaxnn.errors import Error, Limit, require
from jaxnn.loaders.tflite import tensors
from jaxnn.loaders.tflite.contents import Contents
from jaxnn.loaders.tflite.schema import children, vector
from jaxnn.loaders.tflite.tensors import OBJECT_COST


class Stored(NamedTuple):
    """A weight as the file has it."""

    tensor: Tensor
    values: np.ndarray
    buffer: int

    def real(self, order: tuple[int, ...]) -> jax.Array:
        tensor, values = self.tensor, self.values
        real = (
            tensor.real(
                values.astype(np.int64 if tensor.bits > 16 else np.int32) - tensor.zero_point
            )
            if tensor.quantized
            else values
        )
        return jax.device_put(np.array(real.transpose(order), np.float32, order="C"))


class SubgraphTensors:
    def __init__(self, contents: Contents, index: int) -> None:
        self._contents, self._subgraph = contents, contents.subgraphs[index]
        self._tables = children(self._subgraph, "Tensors", Limit.BLOBS)
        for table in self._tables:  # All of them, before any is unpacked.
            contents.spend(tensors.cost(table, contents.buffer(table.Buffer())))
        self.keys = unique_keys(table.Name() or b"tensor" for table in self._tables)
        self.stored: dict[int, Stored] = {}
        self._types: dict[int, Tensor] = {}

    def indices(self, table: Any, field: str) -> list[int]:
        """Only an operator's inputs may be left out, as -1."""
        indices = vector(table, field)
        self._contents.spend(OBJECT_COST * len(indices))
        least = -1 if field == "Inputs" and table is not self._subgraph else 0
        if ((indices < least) | (indices >= len(self._tables))).any():
            raise Error("is damaged: it names a tensor that it lacks")
        return indices.tolist()

    def names(self, indices: list[int]) -> tuple[str, ...]:
        return tuple(self.keys[index] for index in indices)

    def __getitem__(self, index: int) -> Tensor:
        if index not in self._types:
            try:
                self._types[index] = self._read(index)
            except Error as error:
                raise Error(f"tensor {self.keys[index]!r} {error}") from None
        return self._types[index]

    def declared(self, index: int) -> Tensor:
        """Its type alone, whatever its buffer holds."""
        return tensors.declared(self._tables[index], self._scales)

    def _read(self, index: int) -> Tensor:
        table, tensor = self._tables[index], self.declared(index)
        data = self._contents.buffer(table.Buffer())
        is_empty = 0 in tensor.shape and tensor.is_numeric and index not in self._given
        if tensor.source is Source.COMPUTED and (data.size or table.Sparsity() or is_empty):
            tensor, values = tensors.stored(tensor, table, data)
            self.stored[index] = Stored(tensor, values, table.Buffer())
        return tensor

    @cached_property
    def _given(self) -> set[int]:
        """The tensors that have their values from a caller or from an operator."""
        operators = children(self._subgraph, "Operators", Limit.LAYERS)
        outputs = (i for table in operators for i in self.indices(table, "Outputs"))
        return {*self.indices(self._subgraph, "Inputs"), *outputs}

    def _scales(self, index: int) -> np.ndarray:
        table = self._tables[index]
        has_own = table.Quantization() and table.Quantization().DetailsType()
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
