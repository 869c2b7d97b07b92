"""Opening and saving models."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from jaxnn import formats
from jaxnn.convert.retracing import converted
from jaxnn.core import Graph, Model, NetWeights, Weights, signatures
from jaxnn.data.labels import for_classes
from jaxnn.errors import Error, located, quoted, warn
from jaxnn.formats import identify
from jaxnn.formats.sidecars import sidecar_files, with_metadata
from jaxnn.inspection import summary
from jaxnn.loaders.atomic import check_local, write_together
from jaxnn.net import Net, unpack
from jaxnn.passes.constants import mark_constants
from jaxnn.passes.dataflow import features, heads
from jaxnn.passes.initialize import initialize

PathLike = str | os.PathLike[str]


def load(path: PathLike, weights: PathLike | None = None, *, seed: int | None = None) -> Net:
    """Opens a model. Its content decides the format, not its suffix.

    Args:
        path: An ncnn `.param` or `.param.bin`, a `.tflite`, an `.onnx`, a `.task` bundle or
            `bundle.task/name.tflite`, or a folder that holds one model.
        weights: The `.bin`, if it is not the one beside `path`.
        seed: Reads no weights, and draws random ones that keep the activations near 1.

    >>> jaxnn.load("model.param").input_shapes
    ((1, 12, 12),)
    """
    if weights is not None and seed is not None:
        raise Error(f"{path}: give either `weights` or a `seed` for random ones, not both")
    path, graph, arrays = _open(Path(path))
    if arrays is not None and weights is not None:
        raise Error(f"{path}: holds its own weights, so `weights` cannot be given")
    if seed is not None:
        return Net(graph, initialize(graph, seed))
    if arrays is None:
        graph, arrays = _read_weights(graph, None if weights is None else Path(weights))
    _warn_of_nan(path, arrays)
    return Net(mark_constants(graph, arrays), arrays)


def summarize(path: PathLike, *shapes: Sequence[int] | None) -> summary.Summary:
    """`load(path).summary(*shapes)`, also where the weights are missing or unreadable.

    >>> jaxnn.summarize("model.param", (1, 12, 12)).outputs
    {'prob': (10,)}
    """
    graph = read_graph(Path(path))
    with located(graph.source):
        return summary.summarize(graph, shapes)


def read_graph(path: Path) -> Graph:
    """A model's graph, which knows how the weights are stored if they can be read."""
    path, graph, arrays = _open(path)
    if arrays is None and graph.dialect.files(path)[-1].exists():
        try:
            graph, arrays = _read_weights(graph, None)
        except Error as error:
            warn(f"the weights are left out: {error}")
    return graph if arrays is None else mark_constants(graph, arrays)


def _open(path: Path) -> tuple[Path, Graph, NetWeights | None]:
    """The model that a path stands for, its graph, and the weights if they are in the same file."""
    with located(path):
        check_local(path)
        path = identify.model_in(path) if path.is_dir() else path
        file = next((parent for parent in path.parents if parent.is_file()), path)
    with located(file):
        graph, arrays = identify.by_content(file).read(path, file)
        return path, _with_a_label_for_each_class(with_metadata(graph, file)), arrays


def _read_weights(graph: Graph, given: Path | None) -> Model:
    """For a format that has them in a file of their own."""
    path, beside = graph.dialect.files(Path(graph.source))
    if given or (beside != path and beside.exists()):
        with located(given or beside):
            identify.check_weights(given or beside, graph.dialect, is_given=bool(given))
    return graph.dialect.read_weights(graph, given)


def _with_a_label_for_each_class(graph: Graph) -> Graph:
    """A single head tells which lines of a list of labels are not names of classes."""
    if not graph.labels or len(names := heads(graph)) != 1:
        return graph
    count = next(features(graph, node) for node in graph.nodes if node.name in names)
    return graph.with_metadata(labels=for_classes(graph.labels, count))


def save(
    net: Net, path: PathLike, *, storage: Literal["fp32", "fp16", "bf16"] | None = None
) -> None:
    """Writes a net for its runtime. After an exception, the old files are as they were.

    Args:
        net: The net to write.
        path: Ends in `.tflite` or `.onnx`, or in `.param` or `.param.bin` with the weights in the
            `.bin` beside it. A net of another format is converted, in floats. Labels go to
            `NAME.labels.txt`, unless the file holds them itself.
        storage: The type of the kernels. By default, each is stored as it was.

    >>> jaxnn.save(net, "digits.tflite")
    >>> jaxnn.load("digits.tflite").input_shapes
    ((1, 12, 12, 1),)
    """
    with located(path):
        check_local(path)
        if not isinstance(net, Net):
            raise Error(f"can only save a jaxnn.Net, not {type(net).__name__}")
        write_together(contents(net, Path(path), storage))


def contents(
    net: Net, path: Path, storage: str | None = None, *, strict: bool = False
) -> dict[Path, Iterable[bytes]]:
    """What `save` writes. It raises if that would lose a part of this model, or harm another.

    A program may save one model as `a.param` and `a.param.bin` in turn, unless it is `strict`.
    """
    graph, weights = unpack(net)
    _warn_of_nan(path, weights)
    graph, weights = in_format_of(path, graph, weights)
    files = graph.dialect.serialize((graph, weights), path, storage, strict=strict)
    return files | sidecar_files(graph, path, files)


def in_format_of(path: Path, graph: Graph, weights: NetWeights) -> Model:
    if (dialect := formats.by_name(path)) != graph.dialect and (
        others := signatures.other_names(graph)
    ):
        warn(f"{path}: has one entry point of {graph.source}, and not {quoted(others)}")
    return converted(graph, weights, dialect)


def files_of(path: Path) -> list[Path]:
    """The files that make up a model of this name, which must have the suffix of a format."""
    return formats.by_name(path).files(path)


def _warn_of_nan(path: Path, weights: NetWeights) -> None:
    def has_nan(own: Weights) -> bool:
        return any(np.isnan(np.asarray(array, np.float32).max(initial=0)) for array in own.values())

    if layers := [name for name, own in weights.items() if has_nan(own)]:
        warn(f"{path}: has NaN among the weights of {quoted(layers, 3)}")
