"""`jaxnn verify`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import typer

from jaxnn import image
from jaxnn.cli import arguments
from jaxnn.cli.models import described, entry_point
from jaxnn.data import arrays, sounds
from jaxnn.errors import Error
from jaxnn.inspection.verification import verify as library
from jaxnn.net import Net
from jaxnn.tasks.listening import Listening, takes_sound
from jaxnn.tasks.preprocessing import Preprocessing


def verify(args: arguments.Verify) -> None:
    path, against, seed = args.input, args.against, args.seed
    inputs: list[Any] = []
    for_photos = bool(args.size or args.mean or args.norm or args.bgr)
    net = described(entry_point(args.model, args.signature), args)
    if path and (arrays.holds_arrays(path) or sounds.holds_sound(path)):
        if for_photos:
            raise Error("arrays go in as they are: --size, --mean, --norm and --bgr are for photos")
        inputs = [_sound(net, path) if sounds.holds_sound(path) else arrays.read_arrays(path)]
    elif path:
        photo, how = image.load(path), Preprocessing.of(net, args.size)
        print(f"input: {how}", file=sys.stderr)
        inputs = [how.normalize(image.resize(photo, how.size or photo.shape[:2]))]
    elif for_photos:
        if against and arrays.holds_arrays(against):
            raise Error("activations need the input that they came from, not a random one")
        inputs = [_random_photo(Preprocessing.of(net, args.size), seed)]
    options: Any = {"fp16": args.fp16, "tolerance": args.tolerance, "seed": seed}
    report = library.compare(net, inputs, as_loaded=True, against=against, **options)
    print(report.text(every_blob=args.every_blob))
    raise typer.Exit(not report.passed)


def _sound(net: Net, path: Path) -> np.ndarray:
    """All of its frames for a streaming model, and otherwise the loudest."""
    sound = sounds.open_sound(path)
    # Two runtimes must agree on a sound at any rate.
    graph = net.graph if takes_sound(net.graph) else net.graph.with_metadata(sample_rate=sound.rate)
    how = Listening.of(graph, None)
    samples, frames = zip(*how.windows(sound))
    if how.streams:
        return np.stack(frames)
    loudest = int(np.argmax([x @ x for x in samples]))
    print(f"input: frame {loudest + 1} of {len(frames)}, the loudest", file=sys.stderr)
    return frames[loudest]


def _random_photo(preprocessing: Preprocessing, seed: int) -> image.Pixels:
    if not preprocessing.size:
        raise Error("there is no photo to take the size from: give one, or --size 224")
    if not preprocessing.is_known:  # From 0 to 1, as without any option.
        preprocessing = replace(preprocessing, norm=(1 / 255,))
    print(f"input: random pixels, {preprocessing}", file=sys.stderr)
    shape = (*(preprocessing.size or ()), 3)
    return preprocessing.normalize(
        np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)
    )
