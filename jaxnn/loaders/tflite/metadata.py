"""TFLite's metadata: a flatbuffer that describes the tensors, and a zip of files such as labels."""

from collections.abc import Hashable
from typing import Any

from flatbuffers import number_types
from flatbuffers.table import Table

from jaxnn.errors import Limit
from jaxnn.loaders.labels import parse_labels
from jaxnn.loaders.tflite import archives
from jaxnn.loaders.tflite.origin import ModelOrigin

# The fields of the metadata's schema, by their place in their table.
_SUBGRAPHS, _INPUTS, _OUTPUTS, _PROCESS_UNITS, _FILES = 3, 2, 3, 4, 6
_NORMALIZATION, _LABEL_FILES = 1, (2, 3)


def _field(table: Table, place: int) -> int:
    return table.Offset(4 + 2 * place)


def _tables(table: Table, place: int, most: int = 16) -> list[Table]:
    if not (field := _field(table, place)):
        return []
    starts = (table.Vector(field) + 4 * i for i in range(min(table.VectorLen(field), most)))
    return [Table(table.Bytes, table.Indirect(start)) for start in starts]


def _byte(table: Table, place: int) -> int:
    return table.Bytes[table.Pos + field] if (field := _field(table, place)) else 0


def _described(origin: ModelOrigin, side: int) -> list[Table]:
    if not (data := dict(origin.metadata).get(b"TFLITE_METADATA")):
        return []
    root = Table(data, Table(data, 0).Indirect(0))
    return [tensor for graph in _tables(root, _SUBGRAPHS, 1) for tensor in _tables(graph, side)]


def _label_files(origin: ModelOrigin) -> list[str]:
    files = (file for tensor in _described(origin, _OUTPUTS) for file in _tables(tensor, _FILES))
    names = (f.String(f.Pos + _field(f, 0)).decode() for f in files if _byte(f, 2) in _LABEL_FILES)
    return list(filter(dict(origin.files).__contains__, names))


def understood(origin: ModelOrigin) -> tuple[tuple[str, Hashable], ...]:
    """The labels of the first output that has any, and the normalisation of the first input."""
    found: dict[str, Any] = {}
    for unit in (
        u for tensor in _described(origin, _INPUTS)[:1] for u in _tables(tensor, _PROCESS_UNITS)
    ):
        if _byte(unit, 0) == _NORMALIZATION:
            options = Table(unit.Bytes, unit.Indirect(unit.Pos + _field(unit, 1)))
            mean, std = (
                options.GetVectorAsNumpy(number_types.Float32Flags, _field(options, i))
                for i in (0, 1)
            )
            found |= {"mean": tuple(mean.tolist()), "norm": tuple(1 / x for x in std.tolist())}
    if origin.files and (names := _label_files(origin)):
        content = dict(origin.files)[names[0]]
        Limit.LABEL_BYTES.check(len(content))
        found["labels"] = parse_labels(content.decode("utf-8-sig", "replace"))
    return tuple(found.items())


def with_files(model: bytes, origin: ModelOrigin, labels: Any, classes: int) -> bytes:
    """Appends the files again. If the labels have changed, theirs get the new ones, or numbers."""
    if not (files := dict(origin.files)):
        return model
    if (names := _label_files(origin)) and dict(understood(origin))["labels"] != labels:
        Limit.LINES.check(len(labels) if labels else classes)
        text = "".join(f"{label}\n" for label in labels or range(classes))
        files |= dict.fromkeys(names, text.encode(errors="replace"))
    return archives.append(model, files)
