"""TFLite models, on their own or in MediaPipe's `.task` bundles."""

import re
import struct
import zipfile
import zlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import tflite

from jaxnn.core import Graph, NetWeights, Shape, map_nodes, signatures
from jaxnn.core.execution import declared_feeds, infer_shapes
from jaxnn.errors import Error, quoted, warn
from jaxnn.loaders.tflite import metadata
from jaxnn.loaders.tflite.archives import Unzipper
from jaxnn.loaders.tflite.reader import Reader
from jaxnn.loaders.tflite.writer import Writer
from jaxnn.ops.tflite.linear import BATCH_MATMUL
from jaxnn.ops.tflite.operands import DynamicShapeError

SUFFIX = ".tflite"
_ZIP = rb"(\0\0)?PK\x03\x04"
MAGIC = {rb"....TFL3": "a TFLite model", _ZIP: "a zip archive"}
_SUBGRAPHS_SLOT, _OUTPUTS_SLOT = 8, 8
"""Where the vtable of a model has its subgraphs, and that of a subgraph its outputs."""
_DAMAGE = (
    *(ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError),
    *(struct.error, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError),
)
"""What reading at a wrong offset raises, since flatbuffers are read without being verified."""


def read(empty: Graph, data: bytes) -> tuple[Graph, NetWeights]:
    try:
        graph, weights = Reader(data).read(empty)
    except _DAMAGE as error:
        raise Error(f"is damaged or cut short ({type(error).__name__}: {error})") from error
    if odd := [
        n.name for n in graph.every_node if isinstance(n.op, BATCH_MATMUL) and n.op.is_per_column
    ]:
        warn(
            f"{graph.source}: the integer BATCH_MATMUL {quoted(odd, 3)} has scales by column. "
            "jaxnn uses those, while LiteRT's CPU kernels give only zeros"
        )
    return graph, weights


def is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.match(_ZIP, file.read(8)))


def flatbuffer(path: Path) -> bytes:
    """That of a file, or of a model within a bundle."""
    file = next(each for each in (path, *path.parents) if each.is_file())
    if is_zip(file):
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
    return Writer(storage, lambda entry: blob_shapes(entry, entry.outputs)).serialize(
        graph, weights
    )


def labels_in(data: bytes) -> Hashable:
    return metadata.labels(Reader(data).origin())


def blob_shapes(graph: Graph, names: Sequence[str]) -> dict[str, Shape]:
    """On the way to some blobs. Where there are none, those that the file declares must do."""
    takes_numbers = all(graph.tensor(name).is_numeric for name in graph.inputs)
    if not takes_numbers or any(node.op.unsupported for node in graph.between((), names)[0]):
        return {}
    if graph.is_quantized:  # Integer kernels take several times as long to trace.
        graph = map_nodes(graph, lambda n: replace(n, op=graph.dialect.quantizer.float_op(n.op)))
    try:
        return infer_shapes(graph, declared_feeds(graph), names)
    except Error as error:
        # A placeholder may be too small. LiteRT finds the shapes when it is resized.
        if any(map(graph.free_axes, graph.inputs)) or isinstance(
            error.__cause__, DynamicShapeError
        ):
            return {}
        raise


def tensor_indices(graph: Graph, data: bytes, subgraph: int) -> dict[str, int]:
    """For each blob that LiteRT can give, its index in a file that has the graph as a subgraph.

    They are matched by their order, since a signature renames blobs, and saving numbers them anew.
    """
    in_file, indices = Reader(data).outline(Graph(graph.source, graph.dialect), subgraph)
    ours, theirs = ([*signatures.file_ends(each)[0], *each.computed] for each in (graph, in_file))

    def readable(each: Graph, names: list[str]) -> list[str]:
        return [n for n in names if each.tensor(n).is_numeric and not each.tensor(n).variable]

    pairs = zip(readable(graph, ours), readable(in_file, theirs), strict=True)
    return {name: indices[name_in_file] for name, name_in_file in pairs}


def with_outputs(data: bytes, subgraph: int, outputs: Sequence[int]) -> bytearray:
    """The same file with a subgraph moved to the front, and with a new list of outputs for it.

    XNNPACK keeps no other tensor.
    """
    model, result = tflite.Model.GetRootAs(data, 0), bytearray(data + bytes(-len(data) % 4))
    first, chosen = (model.Subgraphs(index)._tab for index in (0, subgraph))
    start = model._tab.Vector(model._tab.Offset(_SUBGRAPHS_SLOT))
    for field, target in [
        (start + 4 * subgraph, first.Pos),
        (start, chosen.Pos),
        (chosen.Pos + chosen.Offset(_OUTPUTS_SLOT), len(result)),
    ]:
        struct.pack_into("<I", result, field, target - field)
    return result + struct.pack(f"<I{len(outputs)}i", len(outputs), *outputs)
