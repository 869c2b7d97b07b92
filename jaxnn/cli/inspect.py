"""`jaxnn inspect`."""

import json
from contextlib import suppress
from typing import Annotated

import typer

from jaxnn.cli.options import Model, Signature, Size
from jaxnn.core import Graph, Shape, signatures
from jaxnn.errors import Error, located
from jaxnn.files import read_graph
from jaxnn.inspection.summary import summarize
from jaxnn.inspection.summary.report import Summary
from jaxnn.tasks.preprocessing import parse_size

Shapes = Annotated[
    list[str] | None,
    typer.Option(help="Instead of --size, a whole shape such as 8,1024. One for each input."),
]


def inspect(
    model: Model,
    size: Size = None,
    shape: Shapes = None,
    signature: Signature = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """List a model's layers with their shapes, parameters, storage and FLOPs. Needs no weights."""
    graph = read_graph(model)
    with located(model):
        graph = graph if signature is None else signatures.select(graph, signature)
    summary = summary_at(graph, size, shape)
    print(json.dumps(summary.to_dict()) if as_json else summary)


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
