"""The tables and buffers of a TFLite file, read within the limits."""

from typing import Any

import numpy as np
import tflite

from jaxnn.errors import Limit
from jaxnn.loaders.tflite import schema
from jaxnn.loaders.tflite.rows import BufferRow, ModelRow, OperatorRow, Rows, SubgraphRow
from jaxnn.loaders.tflite.schema import Vector, children
from jaxnn.loaders.tflite.tensors import OBJECT_COST

Options = tuple[tuple[str, Any], ...]
_SLACK = 2**20
"""So few numbers may come from a file of any size."""


class Contents(Rows):
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._spent = 0
        self.model = tflite.Model.GetRootAs(data, 0)
        root = self.row(ModelRow, self.model._tab.Pos)
        self.subgraphs = self.rows(SubgraphRow, root.subgraphs)
        self._buffers = self.rows(BufferRow, root.buffers)
        self._options: dict[Any, Any] = {}
        codes = children(self.model, "OperatorCodes")
        self.codes = [(self._kind(code), code.Version()) for code in codes]

    def spend(self, elements: int) -> None:
        """Sparse tensors, and tables that point to the same bytes, unpack to more than the file."""
        self._spent += elements
        if self._spent > _SLACK:
            Limit.UNPACKED.check(self._spent)
            Limit.EXPANSION.check((self._spent - _SLACK) // len(self.data))

    def buffer(self, index: int) -> np.ndarray:
        buffer = self._buffers[index]
        if buffer.offset > 1:  # Large models keep their weights after the flatbuffer.
            return np.frombuffer(self.data, np.uint8, buffer.size, buffer.offset)
        return self.array(buffer.data)

    def options(self, operator: OperatorRow) -> tuple[str | None, Options]:
        """The name of their table, which is "" without one and None if unknown, and its fields."""
        kind, place = operator.builtin_options_type, operator.builtin_options
        names, newer = schema.OPTION_UNIONS.values()
        if not (kind and place):
            kind, place, names = operator.builtin_options2_type, operator.builtin_options2, newer
        if not (kind and place) or kind not in names:
            return None if kind and place else "", ()
        if (key := (name := names[kind], self.fields(place))) in self._options:
            return name, self._options[key]
        options = tuple(schema.read_options(name, self.data, place).items())
        lists = [x.data if isinstance(x, Vector) else x for _, x in options]
        if lengths := [len(x) for x in lists if isinstance(x, bytes)]:
            self.spend(OBJECT_COST * sum(lengths))
        else:
            self._options[key] = options
        return name, options

    def custom_options(self, operator: OperatorRow) -> bytes:
        if (start := operator.large_custom_options_offset) > 1:
            data = self.data[start : start + operator.large_custom_options_size]
        else:
            data = self.string(operator.custom_options)
        self.spend(OBJECT_COST * len(data))
        return data

    def text(self, text: bytes | None) -> bytes:
        self.spend(OBJECT_COST * (1 + len(text or b"")))
        return text or b""

    def name(self, text: bytes | None) -> str:
        return self.text(text).decode(errors="backslashreplace")

    def _kind(self, code: Any) -> str:
        if (number := schema.operator_number(code)) == schema.CUSTOM:
            return self.name(code.CustomCode()) or "CUSTOM"
        return schema.OPERATOR_NAMES.get(number, f"builtin {number}")
