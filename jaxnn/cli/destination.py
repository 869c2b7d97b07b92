"""Where a command writes a model, checked before the work begins."""

from pathlib import Path
from typing import Annotated

import typer

from jaxnn.errors import Error, located
from jaxnn.files import files_of
from jaxnn.net import Net, unpack

Output = Annotated[Path, typer.Option("--output", "-o", help="The model file to write.")]


def check_destination(source: Net, output: Path, *others: Path) -> None:
    """`others` are further files that are written."""
    with located(output):
        own = files_of(Path(unpack(source)[0].source), checked=False)
        for path in [*files_of(output), *others]:
            if path.exists() and any(file.exists() and path.samefile(file) for file in own):
                raise Error(f"would overwrite {path.name} of the source model: choose another name")
            path.parent.mkdir(parents=True, exist_ok=True)
