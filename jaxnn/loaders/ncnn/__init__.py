"""ncnn models: a `.param` or a `.param.bin` for the graph, and a `.bin` for the weights."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from jaxnn.errors import Error, Limit, located, quoted, warn
from jaxnn.graph import Graph
from jaxnn.loaders.identify import Format, check_weights
from jaxnn.loaders.ncnn import binary, text, weights, wiring
from jaxnn.loaders.ncnn.storage import TAGS
from jaxnn.op import NetWeights

SUFFIXES = (".param", ".param.bin")


def _is_binary(path: Path) -> bool:
    return path.name.lower().endswith(".param.bin")


def weights_path(path: Path) -> Path:
    return (path.with_suffix("") if _is_binary(path) else path).with_suffix(".bin")


def read_graph(path: Path, format: Format) -> Graph:
    def complain(message: str) -> None:
        warn(f"{path}: {message}")

    Limit.GRAPH_BYTES.check(path.stat().st_size)
    parse = text.parse if format is Format.NCNN_TEXT else binary.parse
    graph = wiring.to_graph(str(path), parse(path.read_bytes(), complain), complain)
    return replace(graph, origin=format)


def read_weights(graph: Graph, path: Path, given: Path | None) -> tuple[Graph, NetWeights]:
    """The weights for the graph from `path`: those in `given`, or else those beside it."""
    source = given or weights_path(path)
    if not given and (source == path or not source.exists()):
        if not any(spec for node in graph.nodes for spec in node.op.weights()):
            return graph, {}
        raise Error(
            f"{path}: found no weights in {source.name!r} beside it: "
            "name them with `weights=`, or pass `seed=` for random ones"
        )
    with located(source):
        check_weights(source)
        return weights.read(source, graph)


def serialize(
    graph: Graph, arrays: NetWeights, path: Path, storage: str | None
) -> dict[Path, Iterable[bytes]]:
    """The content of each of the model's two files."""
    if storage is not None and storage not in TAGS:
        raise Error(f"storage must be one of {quoted(TAGS)} or None, not {storage!r}")
    if storage == "bf16":
        warn(
            f"{path}: needs a recent ncnn: release 20250916 misreads bf16 weights without an error"
        )
    if _is_binary(path):
        lines = wiring.to_lines(graph, spelt=False)
        param = binary.serialize(lines)
        if graph.origin is Format.NCNN_BINARY:
            _warn_of_new_numbers(graph, binary.blob_numbers(lines), path)
    else:
        param = text.serialize(wiring.to_lines(graph))
    return {weights_path(path): weights.serialize(graph, arrays, storage), path: [param]}


def _warn_of_new_numbers(graph: Graph, numbers: Mapping[bytes, int], path: Path) -> None:
    """An application knows the blobs of a `.param.bin` only by their numbers."""
    if any(name != b"%d" % number for name, number in numbers.items()):
        ends = dict.fromkeys(graph.inputs + graph.outputs)
        changes = ", ".join(f"{name} is now {numbers[name.encode()]}" for name in ends)
        warn(f"{path}: its blobs are numbered anew, so update the application's .id.h: {changes}")


def other_readers(path: Path) -> list[Path]:
    """The other graphs that take their weights from the same `.bin` as `path` would."""
    weights = weights_path(path)
    twins = (weights.with_suffix(suffix) for suffix in SUFFIXES)
    return [twin for twin in twins if twin.exists() and not (path.exists() and twin.samefile(path))]
