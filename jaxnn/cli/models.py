"""Opening a model as the options say."""

import sys
from contextlib import suppress
from pathlib import Path

from jaxnn.cli import arguments
from jaxnn.core import Graph, Shape
from jaxnn.data.labels import read_labels
from jaxnn.errors import Error, located, quoted
from jaxnn.files import load
from jaxnn.inspection.summary import summarize
from jaxnn.inspection.summary.report import Summary
from jaxnn.net import Net
from jaxnn.tasks.description import describe
from jaxnn.tasks.preprocessing import parse_size


def described(net: Net, args: arguments.Fed) -> Net:
    """The net with what the options say about it, which the files that are written then keep."""
    said = args.description()
    if path := said.get("labels"):
        with located(path):
            said["labels"] = read_labels(path)
    return describe(net, **said)


def entry_point(model: Path, signature: str | None) -> Net:
    net = load(model)
    if signature is None and len(net.signatures) > 1:
        names = quoted(net.signatures, 20)
        print(
            f"it is the first subgraph that is used: --signature picks among {names}",
            file=sys.stderr,
        )
    return net if signature is None else net.signature(signature)


def summary_at(graph: Graph, size: str | None, shape: list[str] | None) -> Summary:
    if size is not None and shape:
        raise Error("give either --size or --shape, not both")
    shapes = list(map(_parse_shape, shape or ()))
    with located(graph.source):
        return summarize(graph, shapes) if size is None else _at_size(graph, size)


def _parse_shape(text: str) -> Shape:
    try:
        return tuple(map(int, text.replace("x", ",").split(",")))
    except ValueError:
        raise Error(f"--shape must be like 3,224,224, not {text!r}") from None


def _at_size(graph: Graph, text: str) -> Summary:
    if not (size := parse_size(text)):
        raise Error("there is no photo here to take the size of: give one, as in --size 224")
    declared = graph.input_shapes[0] if graph.inputs else None
    if len(graph.inputs) != 1 or (declared and len(declared) != len(graph.dialect.batch_shape) + 3):
        raise Error("--size is for a model that takes one image: give --shape for each input")
    if declared:
        first = graph.dialect.is_channels_first(graph, graph.inputs[0])
        return summarize(graph, [(declared[-3], *size) if first else (*size, declared[-1])])
    try:
        return summarize(graph, [(3, *size)])
    except Error:
        with suppress(Error):  # Few files declare their channels, and this one may take gray.
            return summarize(graph, [(1, *size)])
        raise
