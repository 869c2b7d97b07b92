"""TFLite models, on their own or in MediaPipe's `.task` bundles."""

import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import tflite

from jaxnn.core import Graph, NetWeights, unique_keys
from jaxnn.core.execution import declared_feeds, infer_shapes
from jaxnn.errors import Error, quoted
from jaxnn.loaders import identify
from jaxnn.loaders.tflite.archives import Unzipper
from jaxnn.loaders.tflite.reader import Reader
from jaxnn.loaders.tflite.schema import children
from jaxnn.loaders.tflite.writer import Writer

SUFFIX = ".tflite"
_OUTPUTS_SLOT = 8
"""Where the vtable of a subgraph has its outputs."""
_DAMAGE = (
    *(ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError),
    *(struct.error, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError),
)
"""What reading at a wrong offset raises, since flatbuffers are read without being verified."""


def read(empty: Graph, data: bytes) -> tuple[Graph, NetWeights]:
    try:
        return Reader(data).read(empty)
    except _DAMAGE as error:
        raise Error(f"is damaged or cut short ({type(error).__name__}: {error})") from error


def flatbuffer(path: Path) -> bytes:
    """That of a file, or of a model within a bundle."""
    file = next(each for each in (path, *path.parents) if each.is_file())
    if identify.model_format(file) is identify.Format.BUNDLE:
        return _from_bundle(file.read_bytes(), "/".join(path.parts[len(file.parts) :]))
    return file.read_bytes()


def _from_bundle(data: bytes, inner: str) -> bytes:
    """The named model in a zip of them, or its only one. A bundle may hold other bundles."""
    try:
        models = dict(_models(data))
    except _DAMAGE as error:
        raise Error(f"is a damaged zip archive ({error})") from error
    if not models:
        raise Error(
            "is a zip archive without a .tflite, as PyTorch and pnnx write: convert it first"
        )
    if inner in models or (not inner and len(models) == 1):
        return models[inner] if inner else next(iter(models.values()))
    example = f"BUNDLE/{next(iter(models))}"
    raise Error(f"holds {quoted(models, len(models))}: name one of them, as in {example!r}")


def _models(data: bytes) -> Iterator[tuple[str, bytes]]:
    unzipper = Unzipper(len(data))
    for name, content in unzipper.files(data).items():
        if name.endswith(SUFFIX):
            yield name, content
        elif name.endswith(".task"):
            inner = unzipper.files(content).items()
            yield from ((f"{name}/{n}", model) for n, model in inner if n.endswith(SUFFIX))


def serialize(graph: Graph, weights: NetWeights, storage: str | None) -> bytes:
    if others := graph.other_signatures:
        raise Error(
            f"would lose the other signatures of {graph.source}, {quoted(others)}, "
            "as jaxnn reads only the first subgraph. To save just that, cut it out: "
            "net.cut(net.outputs), or `jaxnn convert --end BLOB`"
        )
    try:
        shapes = infer_shapes(graph, declared_feeds(graph), graph.outputs)
    except Error:
        if not any(map(graph.free_axes, graph.inputs)):
            raise
        shapes = {}  # A placeholder may be too small. LiteRT finds the shapes when it is resized.
    return Writer(graph, shapes, storage).serialize(weights)


def tensor_indices(data: bytes) -> dict[str, int]:
    tables = children(tflite.Model.GetRootAs(data, 0).Subgraphs(0), "Tensors")
    return {name: i for i, name in enumerate(unique_keys(t.Name() or b"tensor" for t in tables))}


def with_outputs(data: bytes, outputs: Sequence[int]) -> bytearray:
    """The same file with a new list of outputs appended, as XNNPACK keeps no other tensor."""
    main, result = (
        tflite.Model.GetRootAs(data, 0).Subgraphs(0)._tab,
        bytearray(data + bytes(-len(data) % 4)),
    )
    field = main.Pos + main.Offset(_OUTPUTS_SLOT)
    struct.pack_into("<I", result, field, len(result) - field)
    return result + struct.pack(f"<I{len(outputs)}i", len(outputs), *outputs)
