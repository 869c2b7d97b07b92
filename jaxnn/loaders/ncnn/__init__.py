"""ncnn models: a `.param` or a `.param.bin` for the graph, and a `.bin` for the weights."""

from pathlib import Path

from jaxnn.errors import Error, Limit, located, quoted, warn
from jaxnn.graph import Graph
from jaxnn.loaders.atomic import write_together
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
    return wiring.to_graph(str(path), parse(path.read_bytes(), complain), complain)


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


def write(graph: Graph, arrays: NetWeights, path: Path, storage: str | None) -> None:
    if storage is not None and storage not in TAGS:
        raise Error(f"storage must be one of {quoted(TAGS)} or None, not {storage!r}")
    if _is_binary(path):
        param = binary.serialize(wiring.to_lines(graph, spelt=False))
    else:
        param = text.serialize(wiring.to_lines(graph))
    write_together({weights_path(path): weights.serialize(graph, arrays, storage), path: [param]})
