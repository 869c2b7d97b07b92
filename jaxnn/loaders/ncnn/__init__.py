"""ncnn models: a `.param` or a `.param.bin` for the graph, and a `.bin` for the weights."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from jaxnn.core import Graph, NetWeights
from jaxnn.errors import Error, Limit, located, quoted, warn
from jaxnn.loaders.identify import Format, check_weights
from jaxnn.loaders.ncnn import binary, text, weights, wiring
from jaxnn.loaders.ncnn.storage import TAGS

SUFFIXES = (".param", ".param.bin")


def _is_binary(path: Path) -> bool:
    return path.name.lower().endswith(".param.bin")


def weights_path(path: Path) -> Path:
    return (path.with_suffix("") if _is_binary(path) else path).with_suffix(".bin")


def read_graph(empty: Graph, format: Format) -> Graph:
    def complain(message: str) -> None:
        warn(f"{path}: {message}")

    Limit.GRAPH_BYTES.check((path := Path(empty.source)).stat().st_size)
    is_binary = format is Format.NCNN_BINARY
    lines = (binary if is_binary else text).parse(path.read_bytes(), complain)
    return wiring.to_graph(empty, lines, complain, is_binary=is_binary)


def read_weights(graph: Graph, given: Path | None) -> tuple[Graph, NetWeights]:
    """Those in `given`, or else those beside the graph's file."""
    path = Path(graph.source)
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
        if isinstance(graph.origin, wiring.GraphOrigin) and graph.origin.is_binary:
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
