"""`jaxnn convert`."""

from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from jaxnn.cli.destination import destination
from jaxnn.cli.inspect import summary_at
from jaxnn.cli.options import Model
from jaxnn.errors import located, printable
from jaxnn.files import contents, load
from jaxnn.loaders.atomic import write_together
from jaxnn.net import Net, unpack

Storage = StrEnum("Storage", ["fp32", "fp16", "bf16"])


def convert(
    model: Model,
    output: Annotated[Path, typer.Argument(help="Ends in .param, .param.bin or .tflite.")],
    storage: Annotated[Storage | None, typer.Option(help="The type of the stored kernels.")] = None,
    end: Annotated[
        list[str] | None, typer.Option(help="A blob to end at instead. It can be repeated.")
    ] = None,
    size: Annotated[
        str | None, typer.Option(help="The input size to declare, as 224 or WIDTHxHEIGHT.")
    ] = None,
) -> None:
    """Convert a TFLite model for ncnn, or change how a model is stored."""
    net = load(model)
    with destination(net, output, same_weights=True):
        graph, weights = unpack(net.cut(end) if end else net)
        if size:
            shapes = summary_at(graph, size, None).inputs.values()
            graph = replace(graph, input_shapes=tuple(shapes))
        with located(output):
            files = contents(Net(graph, weights), output, storage and storage.value, strict=True)
            write_together(files)
    print(f"saved {' and '.join(map(printable, sorted(files, key=lambda path: path != output)))}")
    result = load(output)
    for name, shape in zip(result.inputs, result.input_shapes):
        print(f"input {printable(name)}", shape or "")
    for name in result.outputs:
        print(f"output {printable(name)}")
