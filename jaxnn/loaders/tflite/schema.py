"""The tables of TFLite's schema as plain values, through the accessors that `tflite` generates."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import tflite
from flatbuffers import Builder
from flatbuffers.number_types import Int32Flags
from flatbuffers.table import Table as RawTable

from jaxnn.errors import Error, Limit

TYPES = dict(
    enumerate(
        [
            *("float32", "float16", "int32", "uint8", "int64", "string", "bool", "int16"),
            *("complex64", "int8", "float64", "complex128", "uint64", "resource", "variant"),
            *("uint32", "uint16", "int4", "bfloat16", "int2", "uint4", "e4m3", "e5m2"),
        ]
    )
)
TYPE_NUMBERS = {name: number for number, name in TYPES.items()}
CUSTOM = tflite.BuiltinOperator.CUSTOM
_BUILTIN_CODE_SLOT = 10
_CASE, _CASE_FIELD = "StablehloCaseOptions", "branch_subgraph_indices"
"""It is newer than the `tflite` package, so its one field is read and written here."""


@cache
def names(enumeration: type) -> dict[int, str]:
    return {value: name for name, value in vars(enumeration).items() if not name.startswith("_")}


OPERATOR_NAMES = names(tflite.BuiltinOperator) | {209: "STABLEHLO_CASE"}
OPTION_UNIONS = {
    "builtin_options": names(tflite.BuiltinOptions),
    "builtin_options2": names(tflite.BuiltinOptions2) | {23: _CASE},
}


@cache
def fields(table: str) -> dict[str, str]:
    """From each field's name in snake case to that of its accessor."""
    if table == _CASE:
        return {_CASE_FIELD: ""}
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


def children(table: Any, field: str) -> list[Any]:
    if (count := getattr(table, f"{field}Length")()) > len(table._tab.Bytes) // 4:
        raise Error("is damaged: it declares more than it holds")
    Limit.TABLES.check(count)
    return [getattr(table, field)(index) for index in range(count)]


@dataclass(frozen=True)
class Vector:
    """A list among an operator's options, with the type that the file gives its elements."""

    dtype: str
    data: bytes

    @property
    def values(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype)


def read_options(name: str, data: bytes, place: int) -> dict[str, Any]:
    if name == _CASE:
        raw = RawTable(data, place)
        found = raw.GetVectorAsNumpy(Int32Flags, raw.Offset(4)).tobytes() if raw.Offset(4) else b""
        return {_CASE_FIELD: Vector("int32", found)}
    (table := getattr(tflite, name)()).Init(data, place)

    def read(field: str) -> Any:
        if not hasattr(table, f"{field}AsNumpy"):
            return getattr(table, field)()
        values = getattr(table, f"{field}AsNumpy")()
        return (
            Vector(values.dtype.name, values.tobytes()) if isinstance(values, np.ndarray) else None
        )

    return {key: read(field) for key, field in fields(name).items()}


def options_fields(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of an operator that hold its options."""
    table = Slots([options[_CASE_FIELD]]) if name == _CASE else Table(name, options)
    for union, tables in OPTION_UNIONS.items():
        for kind in (kind for kind, each in tables.items() if each == name):
            return {f"{union}_type": kind, union: table}
    return {}


@dataclass(frozen=True)
class Written:
    """What the builder holds already."""

    offset: int

    def write(self, _: Builder) -> int:
        return self.offset


@dataclass
class Shared:
    """A vector that is written once, however many tables have it."""

    values: np.ndarray
    offset: int = 0

    def write(self, builder: Builder) -> int:
        self.offset = self.offset or builder.CreateNumpyVector(self.values)
        return self.offset


@dataclass(frozen=True)
class Slots:
    """A table to write that the `tflite` package lacks, with its fields in their order.

    They are as for a `Table`. A number takes 32 bits, which also read as a narrower type.
    """

    values: Sequence[Any]

    def write(self, builder: Builder) -> int:
        written = [_written(builder, value) for value in self.values]
        builder.StartObject(len(written))
        for slot, (value, x) in enumerate(zip(self.values, written)):
            if isinstance(value, int):
                builder.PrependInt32Slot(slot, x, 0)
            elif value is not None:
                builder.PrependUOffsetTRelativeSlot(slot, x, 0)
        return builder.EndObject()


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
        case Table() | Slots() | Shared() | Written():
            return value.write(builder)
        case Vector():
            return builder.CreateNumpyVector(value.values)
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
