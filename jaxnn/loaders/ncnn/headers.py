"""The C++ headers with which an application holds a model in its own binary, as from ncnn2mem."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxnn.core import Files, Graph, unique_keys
from jaxnn.data.labels import stem
from jaxnn.loaders.ncnn import binary, wiring
from jaxnn.loaders.ncnn.line import Line
from jaxnn.ops.ncnn import LAYER_TYPES

_BYTES_IN_A_LINE = 16


def paths(model: Path) -> list[Path]:
    return [model.with_name(stem(model) + suffix) for suffix in (".id.h", ".mem.h")]


def _identifier(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]", "_", name)


def _guarded(path: Path, lines: Iterable[str]) -> Iterator[bytes]:
    guard = f"NCNN_INCLUDE_GUARD_{_identifier(path.name)}"
    for line in itertools.chain([f"#ifndef {guard}", f"#define {guard}"], lines, ["#endif"]):
        yield f"{line}\n".encode()


def _array(name: str, data: bytes) -> Iterator[str]:
    yield f"alignas(4) static const unsigned char {name}[] = {{"
    for start in range(0, len(data), _BYTES_IN_A_LINE):
        yield "0x" + data[start : start + _BYTES_IN_A_LINE].hex(",").replace(",", ",0x") + ","
    yield "};" if data else "0};"


def serialize(graph: Graph, weights: bytes, model: Path, guards: Iterable[Line]) -> Files:
    """`weights` is the content of the model's `.bin`."""
    lines, prefix = (
        [*wiring.to_lines(graph, spelt=False), *guards],
        re.sub(r"^(?=\d)", "_", _identifier(stem(model))),
    )
    numbered = wiring.is_numbered(graph)
    numbers = {
        "LAYER": [(line.name, index) for index, line in enumerate(lines)],
        "BLOB": binary.blob_numbers(lines, numbered=numbered).items(),
        "TYPEINDEX": [
            (k.encode(), n) for k, n in binary.type_indices(lines).items() if k not in LAYER_TYPES
        ],
    }
    pairs = [
        (f"{group}_{_identifier(name.decode('latin-1'))}", n)
        for group, each in numbers.items()
        for name, n in each
    ]
    names = (name.replace("#", "__") for name in unique_keys(name.encode() for name, _ in pairs))
    ids = [f"const int {name} = {number};" for name, (_, number) in zip(names, pairs)]
    arrays = itertools.chain(
        _array(f"{prefix}_param_bin", binary.serialize(lines, numbered=numbered)),
        _array(f"{prefix}_bin", weights),
    )
    contents = [f"namespace {prefix}_param_id {{", *ids, "}"], arrays
    return {path: _guarded(path, content) for path, content in zip(paths(model), contents)}
