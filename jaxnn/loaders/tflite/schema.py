"""The tables of TFLite's schema as plain values, through the accessors that `tflite` generates."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import tflite
from flatbuffers import Builder
from flatbuffers.number_types import Int32Flags

from jaxnn.errors import Error, Limit

TYPES = {
    0: "float32",
    1: "float16",
    2: "int32",
    3: "uint8",
    4: "int64",
    6: "bool",
    7: "int16",
    9: "int8",
}
TYPE_NUMBERS = {name: number for number, name in TYPES.items()}
CUSTOM = tflite.BuiltinOperator.CUSTOM
_BUILTIN_CODE_SLOT = 10


@cache
def names(enumeration: type) -> dict[int, str]:
    return {value: name for name, value in vars(enumeration).items() if isinstance(value, int)}


@cache
def fields(table: str) -> dict[str, str]:
    """From each field's name in snake case to that of its accessor."""
    found = (
        name.removeprefix(f"{table}Add") for name in dir(tflite) if name.startswith(f"{table}Add")
    )
    return {re.sub(r"(?<=.)(?=[A-Z])", "_", name).lower(): name for name in found}


def operator_number(code: Any) -> int:
    """The larger of an operator code's two fields, as LiteRT takes it.

    Below 127, `BuiltinCode()` returns the deprecated field, which some writers leave at 0.
    """
    table = code._tab
    return max(table.GetSlot(_BUILTIN_CODE_SLOT, 0, Int32Flags), code.DeprecatedBuiltinCode())


def vector(table: Any, field: str) -> np.ndarray:
    values = getattr(table, f"{field}AsNumpy")()
    return values if isinstance(values, np.ndarray) else np.zeros(0, np.uint8)


def children(table: Any, field: str, limit: Limit = Limit.TABLES) -> list[Any]:
    if (count := getattr(table, f"{field}Length")()) > len(table._tab.Bytes) // 4:
        raise Error("is damaged: it declares more than it holds")
    limit.check(count)
    return [getattr(table, field)(index) for index in range(count)]


def read_options(operator: Any) -> tuple[int, dict[str, Any]]:
    kind, raw = operator.BuiltinOptionsType(), operator.BuiltinOptions()
    if not kind or raw is None or kind not in names(tflite.BuiltinOptions):
        return 0, {}
    name = names(tflite.BuiltinOptions)[kind]
    (table := getattr(tflite, name)()).Init(raw.Bytes, raw.Pos)
    return kind, {
        key: tuple(vector(table, field)[:64].tolist())
        if hasattr(table, f"{field}AsNumpy")
        else getattr(table, field)()
        for key, field in fields(name).items()
    }


@dataclass(frozen=True)
class Table:
    """A table to write. A field is a number, bytes, an array, a table, a list of them, or None."""

    name: str
    fields: Mapping[str, Any]

    def write(self, builder: Builder) -> int:
        given = {key: _written(builder, x) for key, x in self.fields.items() if x is not None}
        getattr(tflite, f"{self.name}Start")(builder)
        for key, value in given.items():
            getattr(tflite, f"{self.name}Add{fields(self.name)[key]}")(builder, value)
        return getattr(tflite, f"{self.name}End")(builder)


def _written(builder: Builder, value: Any) -> Any:
    match value:
        case Table():
            return value.write(builder)
        case bytes():
            return builder.CreateString(value)
        case tuple():
            return builder.CreateNumpyVector(np.array(value, np.int32))
        case np.ndarray():
            builder.Prep(16, value.nbytes)  # LiteRT reads weights in place, with vector loads.
            return builder.CreateNumpyVector(value)
        case list():
            offsets = [table.write(builder) for table in value]
            builder.StartVector(4, len(offsets), 4)
            for offset in reversed(offsets):
                builder.PrependUOffsetTRelative(offset)
            return builder.EndVector()
    return value
