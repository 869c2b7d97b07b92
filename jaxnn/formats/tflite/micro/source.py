"""A model as source code for TFLite Micro: an array, and a header with its arena and operators."""

import json
from collections.abc import Iterator
from pathlib import Path

from jaxnn.core import Files, Graph
from jaxnn.errors import Error, quoted, warn
from jaxnn.formats.tflite.micro import arena, kernels
from jaxnn.loaders.c_source import array, identifier

SUFFIXES = ".cc", ".cpp", ".c", ".h"
_MARK = "// Written by jaxnn for TFLite Micro."
_METHODS = kernels.UNMEASURED | {
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "PADV2": "PadV2",
    "TFLite_Detection_PostProcess": "DetectionPostprocess",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
}
"""The resolver's names for operators, where they are not just those in camel case."""


def serialize(graph: Graph, data: bytes, path: Path) -> Files:
    """`data` is the flatbuffer that the graph was read from. `path` may be either of the files."""
    if free := [name for name in graph.inputs if graph.free_axes(name)]:
        raise Error(f"TFLite Micro cannot resize the input {quoted(free)}: give `size=...`")
    size, _, lacking = arena.arena(graph, {})
    if lacking:
        raise Error(f"TFLite Micro has no {'; '.join(lacking)}")
    if size is None:
        warn(f"{path}: states no arena, since the memory of its custom operators is not known")
    name = identifier(path.stem).strip("_")
    name = name if name[:1].isalpha() else f"model_{name}".rstrip("_")
    source = path if path.suffix in SUFFIXES[:-1] else path.with_suffix(SUFFIXES[0])
    aligned = "_Alignas" if source.suffix == ".c" else 'extern "C" alignas'
    declaration = f"{aligned}({kernels.ALIGNMENT}) const unsigned char {name}_tflite"
    files = {
        path.with_suffix(".h"): _header(graph, name, len(data), size),
        source: array(declaration, data),
    }
    for other in files.keys() - {path}:
        if other.exists() and not other.read_bytes().startswith(_MARK.encode()):
            raise Error(f"would overwrite {other.name}, which jaxnn did not write")
    return {each: ["\n".join([_MARK, *lines, ""]).encode()] for each, lines in files.items()}


def _header(graph: Graph, name: str, length: int, size: int | None) -> Iterator[str]:
    ops, upper = arena.operators(graph), name.upper()
    for side, blobs in ("Input", graph.inputs), ("Output", graph.outputs):
        for index, blob in enumerate(blobs):
            t = graph.tensor(blob)
            line = f"// {side} {index} is {json.dumps(blob)}: {t.dtype} {list(t.shape)}"
            if t.quantized:
                line += f", scale {t.scales[0]:.9g}, zero point {t.zero_points[0]}"
            yield f"{line}."
    yield f"#ifndef JAXNN_{upper}_H\n#define JAXNN_{upper}_H\n"
    yield f"#define {upper}_TFLITE_SIZE {length}"
    if size is not None:
        yield f"// For the reference kernels, and an arena aligned to {kernels.ALIGNMENT} bytes."
        yield f"#define {upper}_ARENA_SIZE {size}"
    if variables := {t.variable for op in ops for t in op.results if t.variable}:
        yield "// The interpreter needs a tflite::MicroResourceVariables with so many."
        yield f"#define {upper}_VARIABLES {len(variables)}"
    methods = sorted({_METHODS.get(op.kind) or op.kind.title().replace("_", "") for op in ops})
    calls = (f"  if (resolver.Add{each}() != kTfLiteOk) return kTfLiteError;\n" for each in methods)
    yield f"""
#ifndef __cplusplus
extern const unsigned char {name}_tflite[];
#else
#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"

extern "C" const unsigned char {name}_tflite[];

using {name}_op_resolver = tflite::MicroMutableOpResolver<{max(len(methods), 1)}>;

inline TfLiteStatus {name}_add_operators({name}_op_resolver& resolver) {{
{"".join(calls)}  return kTfLiteOk;
}}
#endif
#endif"""
