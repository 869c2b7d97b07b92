"""Labels and preprocessing, in the files that people keep beside a model."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxnn.core import Files, Graph
from jaxnn.data.labels import format_labels, labels_paths, read_labels, stem
from jaxnn.errors import Error, Limit, located, printable, warn
from jaxnn.formats import identify
from jaxnn.loaders import description, ultralytics

_OF_THE_FOLDER = ultralytics.BESIDE, "labels.txt", "synset_words.txt"


def _read(path: Path) -> dict[str, Any]:
    if path.name != ultralytics.BESIDE:
        return {"labels": read_labels(path)}
    Limit.YAML_BYTES.check(path.stat().st_size)
    return ultralytics.read(path.name, path.read_bytes())


def with_metadata(graph: Graph, model: Path) -> Graph:
    graph = _with_labels(graph, model)
    if not (path := description.beside(model)).is_file():
        return graph
    with located(path):
        Limit.YAML_BYTES.check(path.stat().st_size)
        return graph.with_metadata(**description.decode(path.read_bytes()))


def sidecar_files(graph: Graph, model: Path, files: Files) -> Files:
    """What to write beside a model's own files, for its labels and its description."""
    dialect = graph.dialect
    graph = dialect.main_entry(graph)
    labels = _labels_files(graph, model, embedded=dialect.holds_labels(graph, files))
    return labels if dialect.holds_description else labels | _description_files(graph, model)


def _description_files(graph: Graph, model: Path) -> Files:
    """One that is there already would describe the old model."""
    own, path = description.of(graph.metadata), description.beside(model)
    return {path: [description.encode(own)]} if own or path.exists() else {}


def _with_labels(graph: Graph, model: Path) -> Graph:
    """Adds what the first file that is found says."""
    # What a file says itself goes before any list but the one that bears its name.
    shared = () if graph.metadata else map(model.with_name, _OF_THE_FOLDER)
    for path in filter(Path.is_file, [*labels_paths(model), *shared]):
        try:
            found = _read(path)
        except (Error, OSError) as error:
            warn(f"{path}: is ignored: {printable(error)}")
            continue
        if graph.input_shapes == (None,) and "input_size" in found:
            graph = replace(graph, input_shapes=((len(found["mean"]), *found["input_size"]),))
        return graph.with_metadata(**found)
    return graph


def labels_destination(model: Path) -> Path:
    """Where a model's labels can be written without becoming another model's too."""
    exact, usual = labels_paths(model)
    others = (p for p in model.parent.iterdir() if stem(p) == stem(model) and p.name != model.name)
    return exact if exact.exists() or any(map(identify.is_model, others)) else usual


def _labels_files(graph: Graph, model: Path, *, embedded: bool) -> Files:
    """`embedded` says that the model's own file holds them."""
    labels = graph.labels
    own = next(filter(Path.is_file, labels_paths(model)), None)
    if not labels:
        if own:
            warn(f"{model}: has no labels, but will be loaded with those of {own.name} beside it")
        return {}
    if embedded and not own:
        return {}
    # A list of its own would hide the preprocessing that the YAML has besides the same labels.
    with suppress(Error, OSError):
        if _read(own or model.with_name(ultralytics.BESIDE))["labels"] == labels:
            return {}
    return {labels_destination(model): [format_labels(labels)]}
