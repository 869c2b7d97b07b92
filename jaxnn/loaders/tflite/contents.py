"""The tables and buffers of a TFLite file, read within the limits."""

from typing import Any

import numpy as np
import tflite

from jaxnn.errors import Limit
from jaxnn.loaders.tflite import schema
from jaxnn.loaders.tflite.schema import children, vector
from jaxnn.loaders.tflite.tensors import OBJECT_COST

_SLACK = 2**20
"""So few numbers may come from a file of any size."""


class Contents:
    def __init__(self, data: bytes) -> None:
        self.data, self._spent = data, 0
        self.model = tflite.Model.GetRootAs(data, 0)
        self.subgraphs = children(self.model, "Subgraphs")
        self._buffers = children(self.model, "Buffers")
        codes = children(self.model, "OperatorCodes")
        self.codes = [(self._kind(code), code.Version()) for code in codes]

    def spend(self, elements: int) -> None:
        """Sparse tensors, and tables that point to the same bytes, unpack to more than the file."""
        self._spent += elements
        Limit.UNPACKED.check(self._spent)
        Limit.EXPANSION.check((self._spent - _SLACK) // len(self.data))

    def buffer(self, index: int) -> np.ndarray:
        buffer = self._buffers[index]
        if buffer.Offset() > 1:  # Large models keep their weights after the flatbuffer.
            return np.frombuffer(self.data, np.uint8, buffer.Size(), buffer.Offset())
        return vector(buffer, "Data")

    def custom_options(self, operator: Any) -> bytes:
        if (start := operator.LargeCustomOptionsOffset()) > 1:
            data = self.data[start : start + operator.LargeCustomOptionsSize()]
        else:
            data = vector(operator, "CustomOptions").tobytes()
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
