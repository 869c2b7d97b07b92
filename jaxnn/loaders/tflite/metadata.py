"""TFLite's metadata: a flatbuffer that describes the tensors, and a zip of files such as labels."""

from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from flatbuffers import number_types
from flatbuffers.table import Table

from jaxnn.core import Graph, Tensor
from jaxnn.errors import Error, Limit, located
from jaxnn.loaders import description, ultralytics
from jaxnn.loaders.labels import format_labels, parse_labels
from jaxnn.loaders.sounds import RATES
from jaxnn.loaders.tflite import archives
from jaxnn.loaders.tflite.origin import ModelOrigin

# The fields of the metadata's schema, by their place in their table.
_SUBGRAPHS, _INPUTS, _OUTPUTS, _PROCESS_UNITS, _FILES = 3, 2, 3, 4, 6
_CONTENT = 3
_NORMALIZATION, _AUDIO, _LABEL_FILES = 1, 4, (2, 3)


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


def _normalization(origin: ModelOrigin, tensor: Tensor | None) -> dict[str, Any]:
    inputs = _described(origin, _INPUTS)[:1]
    for unit in (unit for each in inputs for unit in _tables(each, _PROCESS_UNITS)):
        if _byte(unit, 0) != _NORMALIZATION:
            continue
        if tensor and tensor.dtype == "uint8":  # MediaPipe normalises only for a float input.
            zero, scale = (*tensor.zero_points, 0)[0], (*tensor.scales, 1.0)[0]
            return {"mean": (float(zero),), "norm": (scale,)}
        options = Table(unit.Bytes, unit.Indirect(unit.Pos + _field(unit, 1)))
        mean, std = (
            options.GetVectorAsNumpy(number_types.Float32Flags, _field(options, i)) for i in (0, 1)
        )
        return {"mean": tuple(mean.tolist()), "norm": tuple(1 / x for x in std.tolist())}
    return {}


def _child(table: Table, place: int) -> Table | None:
    field = _field(table, place)
    return Table(table.Bytes, table.Indirect(table.Pos + field)) if field else None


def _sample_rate(origin: ModelOrigin) -> dict[str, Any]:
    for tensor in _described(origin, _INPUTS)[:1]:
        content = _child(tensor, _CONTENT)
        if content and _byte(content, 0) == _AUDIO and (audio := _child(content, 1)):
            rate = audio.GetSlot(4, 0, number_types.Uint32Flags)
            return {"sample_rate": rate} if rate in RATES else {}
    return {}


def _of_ultralytics(origin: ModelOrigin) -> tuple[str, dict[str, Any]] | None:
    """The name of the file that its exporter appended, and what that says."""
    for name, content in origin.files:
        if name in ultralytics.APPENDED:
            with suppress(Error):  # Other exporters may use the name for something else.
                return name, ultralytics.read(name, content)
    return None


def understood(origin: ModelOrigin, tensor: Tensor | None) -> tuple[tuple[str, Hashable], ...]:
    """The labels of the first output that has any, and the normalisation of the first input."""
    found = _normalization(origin, tensor) | _sample_rate(origin)
    if origin.files and (names := _label_files(origin)):
        content = dict(origin.files)[names[0]]
        Limit.LABEL_BYTES.check(len(content))
        if names[0] not in ultralytics.APPENDED:
            found["labels"] = parse_labels(content.decode("utf-8-sig", "replace"))
    if exported := _of_ultralytics(origin):
        found |= exported[1]
    if data := dict(origin.metadata).get(description.ENTRY):
        with located("its description"):
            found |= description.decode(data)
    return tuple(found.items())


def entries(origin: ModelOrigin, graph: Graph) -> dict[bytes, bytes]:
    """The file's own, and the graph's description if those do not give it."""
    own, first = (
        description.of(graph.metadata),
        graph.tensor(graph.inputs[0]) if graph.inputs else None,
    )
    is_known = own == description.of(understood(origin, first))
    return dict(origin.metadata) | (
        {} if is_known else {description.ENTRY: description.encode(own)}
    )


def holds_labels(origin: object) -> bool:
    return isinstance(origin, ModelOrigin) and "labels" in dict(understood(origin, None))


def with_files(model: bytes, origin: ModelOrigin, labels: Any, classes: int) -> bytes:
    """Appends the files again. If the labels have changed, theirs get the new ones, or numbers."""
    if not (files := dict(origin.files)):
        return model
    if dict(understood(origin, None)).get("labels", labels) != labels:
        Limit.LINES.check(len(labels) if labels else classes)
        labels = labels or range(classes)
        lists = dict.fromkeys(_label_files(origin), format_labels(labels))
        if exported := _of_ultralytics(origin):
            lists[exported[0]] = ultralytics.with_labels(exported[0], files[exported[0]], labels)
        files |= lists
    return archives.append(model, files)
