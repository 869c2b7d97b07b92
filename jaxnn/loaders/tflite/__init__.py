"""TFLite models, on their own or in MediaPipe's `.task` bundles."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from jaxnn.errors import Error, quoted
from jaxnn.execute import infer_shapes
from jaxnn.graph import Graph
from jaxnn.loaders.tflite import metadata
from jaxnn.loaders.tflite.archives import Unzipper
from jaxnn.loaders.tflite.origin import ModelOrigin
from jaxnn.loaders.tflite.reader import Reader
from jaxnn.loaders.tflite.writer import Writer
from jaxnn.op import NetWeights
from jaxnn.typed import declared_feeds

SUFFIX = ".tflite"
_DAMAGE = (
    *(ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError),
    *(struct.error, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError),
)
"""What reading at a wrong offset raises, since flatbuffers are read without being verified."""


def read(source: Path, data: bytes) -> tuple[Graph, NetWeights]:
    try:
        return Reader(str(source), data).read()
    except _DAMAGE as error:
        raise Error(f"is damaged or cut short ({type(error).__name__}: {error})") from error


def from_bundle(data: bytes, inner: str) -> bytes:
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
    if others := other_signatures(graph):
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


def other_signatures(graph: Graph) -> tuple[str, ...]:
    return graph.origin.other_signatures if isinstance(graph.origin, ModelOrigin) else ()


def holds_labels(graph: Graph) -> bool:
    return isinstance(graph.origin, ModelOrigin) and metadata.holds_labels(graph.origin)
