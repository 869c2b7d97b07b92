"""`jaxnn convert`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxnn.cli.destination import check_destination
from jaxnn.cli.recipe import Model
from jaxnn.errors import printable
from jaxnn.files import files_of, load, save

Storage = StrEnum("Storage", ["fp32", "fp16", "bf16"])


def convert(
    model: Model,
    output: Annotated[Path, typer.Argument(help="Ends in .param, .param.bin or .tflite.")],
    storage: Annotated[Storage | None, typer.Option(help="The type of the stored kernels.")] = None,
    end: Annotated[
        list[str] | None, typer.Option(help="A blob to end at instead. It can be repeated.")
    ] = None,
) -> None:
    """Convert a TFLite model for ncnn, or change how a model is stored."""
    net = load(model)
    check_destination(net, output)
    chosen: Any = storage and storage.value
    save(net.cut(end) if end else net, output, storage=chosen)
    print(f"saved {' and '.join(map(printable, files_of(output)))}")
    result = load(output)
    for name, shape in zip(result.inputs, result.input_shapes):
        print(f"input {printable(name)}", shape or "")
    for name in result.outputs:
        print(f"output {printable(name)}")
