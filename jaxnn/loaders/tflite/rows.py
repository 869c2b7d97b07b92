"""The tables of which a file has many. The generated accessors take 20 times as long for them."""

from struct import Struct, unpack_from
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxnn.errors import Error, Limit

Row = TypeVar("Row", bound=tuple[int, ...])
_signed, _unsigned, _short = (Struct(f"<{code}").unpack_from for code in "iIH")


class TensorRow(NamedTuple):
    shape: int
    type: int
    buffer: int
    name: int
    quantization: int
    is_variable: int
    sparsity: int
    shape_signature: int


class QuantizationRow(NamedTuple):
    min: int
    max: int
    scale: int
    zero_point: int
    details_type: int
    details: int
    quantized_dimension: int


class BlockwiseRow(NamedTuple):
    scales: int
    zero_points: int
    block_size: int


class OperatorRow(NamedTuple):
    opcode_index: int
    inputs: int
    outputs: int
    builtin_options_type: int
    builtin_options: int
    custom_options: int
    custom_options_format: int
    mutating_variable_inputs: int
    intermediates: int
    large_custom_options_offset: int
    large_custom_options_size: int
    builtin_options2_type: int
    builtin_options2: int


class BufferRow(NamedTuple):
    data: int
    offset: int
    size: int


class SubgraphRow(NamedTuple):
    tensors: int
    inputs: int
    outputs: int
    operators: int
    name: int


class ModelRow(NamedTuple):
    version: int
    operator_codes: int
    subgraphs: int
    description: int
    buffers: int


_CODES: dict[type, str] = {
    TensorRow: "*bI**?**",
    QuantizationRow: "****B*i",
    BlockwiseRow: "iii",
    OperatorRow: "I**B**b**QQB*",
    BufferRow: "*QQ",
    SubgraphRow: "*****",
    ModelRow: "I****",
}
"""The type of each field, as `struct` has it. A `*` is a vector, a string or another table."""


class Rows:
    """Reads a flatbuffer. A field that is no number is read as its place, which is 0 without it."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._layouts: dict[tuple[type, int], list[Any]] = {}

    def row(self, kind: type[Row], place: int) -> Row:
        key = kind, place - _signed(data := self.data, place)[0]
        layout = self._layouts.get(key) or self._layouts.setdefault(key, self._layout(*key))
        fields = [
            at and read(data, place + at)[0] + (place + at) * is_place
            for at, read, is_place in layout
        ]
        return tuple.__new__(kind, fields)

    def _layout(self, kind: type, vtable: int) -> list[Any]:
        count = _short(self.data, vtable)[0] // 2 - 2
        return [
            (
                _short(self.data, vtable + 4 + 2 * slot)[0] if slot < count else 0,
                _unsigned if code == "*" else Struct(f"<{code}").unpack_from,
                code == "*",
            )
            for slot, code in enumerate(_CODES[kind])
        ]

    def rows(self, kind: type[Row], place: int, limit: Limit = Limit.TABLES) -> list[Row]:
        if (count := self.length(place)) > len(self.data) // 4:
            raise Error("is damaged: it declares more than it holds")
        limit.check(count)
        steps = enumerate(self.array(place, np.uint32).tolist(), 1)
        return [self.row(kind, place + 4 * index + step) for index, step in steps]

    def length(self, place: int) -> int:
        return place and _unsigned(self.data, place)[0]

    def array(self, place: int, dtype: type = np.uint8) -> np.ndarray:
        return np.frombuffer(self.data, dtype, self.length(place), place + 4)

    def ints(self, place: int) -> tuple[int, ...]:
        return unpack_from(f"<{self.length(place)}i", self.data, place + 4) if place else ()

    def string(self, place: int) -> bytes:
        return unpack_from(f"{self.length(place)}s", self.data, place + 4)[0] if place else b""

    def fields(self, place: int) -> tuple[int, bytes]:
        """What is equal for tables of numbers that are equal: the vtable, and their own bytes."""
        vtable = place - _signed(self.data, place)[0]
        return vtable, self.data[place + 4 : place + _short(self.data, vtable + 2)[0]]
