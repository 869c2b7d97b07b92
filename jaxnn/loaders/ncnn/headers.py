"""The C++ headers with which an application holds a model in its own binary, as from ncnn2mem."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxnn.core import Files, Graph, unique_keys
from jaxnn.data.labels import stem
from jaxnn.loaders.c_source import array, identifier
from jaxnn.loaders.ncnn import binary, wiring
from jaxnn.loaders.ncnn.line import Line
from jaxnn.ops.ncnn import LAYER_TYPES

_ARRAY = "alignas(4) static const unsigned char"


def paths(model: Path) -> list[Path]:
    return [model.with_name(stem(model) + suffix) for suffix in (".id.h", ".mem.h")]


def _guarded(path: Path, lines: Iterable[str]) -> Iterator[bytes]:
    guard = f"NCNN_INCLUDE_GUARD_{identifier(path.name)}"
    for line in itertools.chain([f"#ifndef {guard}", f"#define {guard}"], lines, ["#endif"]):
        yield f"{line}\n".encode()


def serialize(graph: Graph, weights: bytes, model: Path, guards: Iterable[Line]) -> Files:
    """`weights` is the content of the model's `.bin`."""
    lines, prefix = (
        [*wiring.to_lines(graph, spelt=False), *guards],
        re.sub(r"^(?=\d)", "_", identifier(stem(model))),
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
        (f"{group}_{identifier(name.decode('latin-1'))}", n)
        for group, each in numbers.items()
        for name, n in each
    ]
    names = (name.replace("#", "__") for name in unique_keys(name.encode() for name, _ in pairs))
    ids = [f"const int {name} = {number};" for name, (_, number) in zip(names, pairs)]
    arrays = itertools.chain(
        array(f"{_ARRAY} {prefix}_param_bin", binary.serialize(lines, numbered=numbered)),
        array(f"{_ARRAY} {prefix}_bin", weights),
    )
    contents = [f"namespace {prefix}_param_id {{", *ids, "}"], arrays
    return {path: _guarded(path, content) for path, content in zip(paths(model), contents)}
