"""ncnn models: a `.param` or a `.param.bin` for the graph, and a `.bin` for the weights."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from jaxnn.core import Graph, NetWeights
from jaxnn.errors import Error, Limit, located, quoted, warn
from jaxnn.loaders.ncnn import binary, magic, releases, text, weights, wiring
from jaxnn.loaders.ncnn.line import Line
from jaxnn.loaders.ncnn.storage import TAGS

SUFFIXES = (".param", ".param.bin")


def _is_binary(path: Path) -> bool:
    return path.name.lower().endswith(".param.bin")


def weights_path(path: Path) -> Path:
    return (path.with_suffix("") if _is_binary(path) else path).with_suffix(".bin")


def read_graph(empty: Graph) -> Graph:
    def complain(message: str) -> None:
        warn(f"{path}: {message}")

    Limit.GRAPH_BYTES.check((path := Path(empty.source)).stat().st_size)
    in_words = magic.is_binary(path)
    lines = (binary if in_words else text).parse(path.read_bytes(), complain)
    return wiring.to_graph(empty, lines, complain, is_binary=in_words)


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
        return weights.read(source, graph)


def serialize(
    graph: Graph, arrays: NetWeights, path: Path, storage: str | None, guards: Sequence[Line] = ()
) -> dict[Path, Iterable[bytes]]:
    """The content of each of the model's two files."""
    if storage is not None and storage not in TAGS:
        raise Error(f"storage must be one of {quoted(TAGS)} or None, not {storage!r}")
    if _is_binary(path):
        lines = [*wiring.to_lines(graph, spelt=False), *guards]
        param = binary.serialize(lines, numbered=wiring.is_numbered(graph))
    else:
        param = text.serialize([*wiring.to_lines(graph), *guards])
    return {weights_path(path): weights.serialize(graph, arrays, storage), path: [param]}


def guards(graph: Graph, path: Path, storage: str | None) -> list[Line]:
    """The lines that keep a release from loading a file that it would misread, if one would."""
    if wiring.is_as_loaded(graph) and storage != "bf16":
        return []
    needs = [(release, str(node)) for release, node in releases.needs(graph)]
    kernels = (
        (n, w) for n in graph.nodes for w in n.op.weights() if w.tagged and not w.quantization
    )
    if any((storage or weights.storage_name(*each)) == "bf16" for each in kernels):
        needs.insert(0, (releases.NEWEST, "bf16 weights"))
    if not needs:
        return []
    release, reason = max(needs, key=lambda need: need[0])
    warn(f"{path}: needs ncnn {release} or later, for {reason}; older releases will not load it")
    return releases.guard(release)


def other_readers(path: Path) -> list[Path]:
    """The other graphs that take their weights from the same `.bin` as `path` would."""
    weights = weights_path(path)
    twins = (weights.with_suffix(suffix) for suffix in SUFFIXES)
    return [twin for twin in twins if twin.exists() and not (path.exists() and twin.samefile(path))]


def lines_of(path: Path, content: bytes) -> list[Line]:
    with located(path.name):
        return (binary if _is_binary(path) else text).parse(content, warn)


def has_layers(path: Path, lines: list[Line]) -> bool:
    """Whether a file has these types and parameters, and so reads the same weights rightly."""
    ours, theirs = (
        binary.serialize([replace(line, inputs=(), outputs=()) for line in each])
        for each in (lines, lines_of(path, path.read_bytes()))
    )
    return ours == theirs
