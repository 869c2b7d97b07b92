"""The arguments and options that several commands have."""

from pathlib import Path
from typing import Annotated

import typer

Model = Annotated[Path, typer.Argument(help="A model file, or a folder that holds one.")]
Size = Annotated[
    str | None,
    typer.Option(help="The input size, as 224 or WIDTHxHEIGHT, where the model declares none."),
]
Mean = Annotated[
    str | None, typer.Option(help="Subtracted from pixels of 0 to 255: one number, or a,b,c.")
]
Norm = Annotated[str | None, typer.Option(help="Then multiplies them: 1/255, say, or a,b,c.")]
Bgr = Annotated[bool, typer.Option("--bgr", help="The model takes blue first.")]
