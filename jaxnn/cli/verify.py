"""`jaxnn verify`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from jaxnn import image
from jaxnn.cli.options import Bgr, Mean, Model, Norm, Size
from jaxnn.errors import Error
from jaxnn.files import load
from jaxnn.inspection.verification import verify as library
from jaxnn.loaders import arrays
from jaxnn.tasks.preprocessing import Preprocessing


def verify(
    model: Model,
    input: Annotated[
        Path | None,
        typer.Argument(help="A photo, a .npy, or a .npz with each input by name. Else random."),
    ] = None,
    against: Annotated[
        Path | None,
        typer.Option(help="Another model, or a .npz of activations, in place of the runtime."),
    ] = None,
    fp16: Annotated[
        bool, typer.Option("--fp16", help="Find what overflows or loses most in half precision.")
    ] = False,
    tolerance: Annotated[
        float, typer.Option(min=0, help="As a fraction of a blob's largest magnitude.")
    ] = library.TOLERANCE,
    size: Size = None,
    mean: Mean = None,
    norm: Norm = None,
    bgr: Bgr = False,
    seed: Annotated[int, typer.Option(min=0, help="For the random input.")] = 0,
    every_blob: Annotated[bool, typer.Option("--all", help="List every blob.")] = False,
) -> None:
    """Compare every blob with the model's own runtime, and name the first that differs."""
    inputs: list[Any] = []
    for_photos = bool(size or mean or norm or bgr)
    if input and arrays.holds_arrays(input):
        if for_photos:
            raise Error("arrays go in as they are: --size, --mean, --norm and --bgr are for photos")
        inputs = [arrays.read_arrays(input)]
    elif input:
        photo, preprocessing = (
            image.load(input),
            Preprocessing.of(load(model), size, mean, norm, bgr),
        )
        print(f"input: {preprocessing}", file=sys.stderr)
        inputs = [
            preprocessing.normalize(image.resize(photo, preprocessing.size or photo.shape[:2]))
        ]
    elif for_photos:
        if against and arrays.holds_arrays(against):
            raise Error("activations need the input that they came from, not a random one")
        inputs = [_random_photo(Preprocessing.of(load(model), size, mean, norm, bgr), seed, norm)]
    report = library.verify(
        model, *inputs, against=against, fp16=fp16, tolerance=tolerance, seed=seed
    )
    print(report.text(every_blob=every_blob))
    raise typer.Exit(not report.passed)


def _random_photo(preprocessing: Preprocessing, seed: int, norm: str | None) -> image.Pixels:
    if not preprocessing.size:
        raise Error("there is no photo to take the size from: give one, or --size 224")
    if not norm and (preprocessing.mean, preprocessing.norm) == ((0,), (1,)):
        preprocessing = replace(
            preprocessing, norm=(1 / 255,)
        )  # From 0 to 1, as without any option.
    print(f"input: random pixels, {preprocessing}", file=sys.stderr)
    shape = (*(preprocessing.size or ()), 3)
    return preprocessing.normalize(
        np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)
    )
