"""`jaxnn run`."""

import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from PIL import Image

from jaxnn import image
from jaxnn.cli import samples
from jaxnn.cli.options import Bgr, Mean, Model, Norm, Size
from jaxnn.core import Names
from jaxnn.errors import Error, located, printable
from jaxnn.files import load
from jaxnn.loaders import arrays
from jaxnn.loaders.labels import Labels, read_labels
from jaxnn.net import Net, unpack
from jaxnn.tasks import detection, pictures
from jaxnn.tasks.preprocessing import Preprocessing

Report = dict[str, Any]


def run(
    model: Model,
    inputs: Annotated[
        list[Path],
        typer.Argument(help="Photos, folders, .npy arrays, or .npz files with each input by name."),
    ],
    size: Size = None,
    mean: Mean = None,
    norm: Norm = None,
    bgr: Bgr = False,
    labels: Annotated[
        Path | None, typer.Option(help="A text file with a class on each line.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="How many classes to show.")] = 5,
    threshold: Annotated[float | None, typer.Option(help="The lowest score of a box.")] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The folder for pictures and arrays.")
    ] = Path("jaxnn-output"),
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a JSON list, for scripts.")
    ] = False,
) -> None:
    """Run a model: show its top classes, draw its boxes, or save its output image."""
    net, paths = load(model), list(samples.expanded(inputs))
    preprocessing = samples.preprocessing_for(net, paths, size, mean, norm, bgr)
    with located(labels):
        names = read_labels(labels) if labels else net.metadata.get("labels", ())
    runner = _Runner(net, preprocessing, names, top, threshold, output)
    reports = []
    for path in paths:
        try:
            reports.append({"input": str(path)} | runner.report(path))
        except _Unreadable as error:
            reports.append({"input": str(path), "error": str(error)})
            print(f"error: {printable(error)}", file=sys.stderr)
        else:
            if not as_json:
                print("\n".join(_lines(reports[-1])))
    if as_json:
        print(json.dumps(reports, indent=2))
    raise typer.Exit(any("error" in report for report in reports))


class _Unreadable(Error):
    """One input is bad, and the others can still be run."""


def _read(path: Path) -> Any:
    try:
        return samples.read(path)
    except Error as error:
        raise _Unreadable(error) from None


@dataclass
class _Runner:
    net: Net
    preprocessing: Preprocessing | None
    labels: Labels
    top: int
    threshold: float | None
    folder: Path
    stems: Names = field(default_factory=Names)

    @cached_property
    def compiled(self) -> Callable[..., Any]:
        return self.net.compile()

    @cached_property
    def decoder(self) -> Callable[[tuple[int, ...]], detection.Decoder | None]:
        return cache(partial(detection.decoder, self.net, threshold=self.threshold))

    def outputs(self, x: Any, shaped_by: Path | None) -> list[Any]:
        """A shape that the net refuses is the fault of one file, if that file gave it."""
        try:
            y = self.compiled(x)
        except Error as error:
            raise _Unreadable(f"{shaped_by}: {error}") if shaped_by else error from None
        return list(y.values() if isinstance(y, dict) else y if isinstance(y, tuple) else [y])

    def report(self, path: Path) -> Report:
        data = _read(path)
        if self.preprocessing and not arrays.holds_arrays(path):
            return self.of_photo(path, data, self.preprocessing)
        outputs = self.outputs(data, path)
        if decoder := self.decoder(np.shape(data)):
            rows = np.asarray(decoder.rows(outputs))
            return {"detections": detection.detections(rows, rows[:, 2:], self.labels, decoder)}
        return self.of_arrays(path, outputs)

    def of_photo(self, path: Path, photo: np.ndarray, preprocessing: Preprocessing) -> Report:
        size = preprocessing.size or photo.shape[:2]
        decoder = self.decoder(preprocessing.normalize(np.zeros((*size, 3), np.uint8)).shape)
        if decoder and decoder.letterbox:
            fitted, placement = image.letterbox(photo, size)
        else:
            fitted, placement = (
                image.resize(photo, size),
                image.Placement(photo.shape[:2], size, (0, 0)),
            )
        outputs = self.outputs(
            preprocessing.normalize(fitted), None if preprocessing.size else path
        )
        if decoder:
            rows = np.asarray(decoder.rows(outputs))
            boxes = np.asarray(placement.restore(rows[:, 2:]))
            found = detection.detections(rows, boxes, self.labels, decoder)
            return {"detections": found} | self.saved(path, pictures.with_boxes(photo, found))
        graph, y = unpack(self.net)[0], np.asarray(outputs[0])
        first = graph.dialect.is_channels_first(graph, graph.outputs[0])
        if len(outputs) == 1 and (
            picture := pictures.as_picture(y, preprocessing, channels_first=first)
        ):
            return self.saved(path, picture)
        return self.of_arrays(path, outputs)

    def of_arrays(self, path: Path, outputs: list[Any]) -> Report:
        if classes := detection.top_classes(outputs, self.labels, self.top):
            return {"classes": classes}
        shapes = {name: list(y.shape) for name, y in zip(self.net.outputs, outputs)}
        # By position, since a blob's name need not be a harmless file name.
        return {"shapes": shapes} | self.saved(path, outputs)

    def saved(self, source: Path, result: Image.Image | list[Any]) -> Report:
        is_picture = isinstance(result, Image.Image)
        name = f"{self.stems.fresh(source.stem)}.out.{'png' if is_picture else 'npz'}"
        with located(path := self.folder / name):
            self.folder.mkdir(parents=True, exist_ok=True)
            if isinstance(result, Image.Image):
                result.save(path)
            else:
                np.savez(path, *result)
        return {"saved": str(path)}


def _lines(report: Report) -> Iterator[str]:
    yield printable(report["input"])
    for item in report.get("classes", []) + report.get("detections", []):
        box = f"  {item['box']}" if "box" in item else ""
        score = np.nan if item["score"] is None else item["score"]
        yield f"  {score:7.4f}  {pictures.caption(item)}{box}"
    if report.get("detections") == []:
        yield "  nothing found"
    for index, (name, shape) in enumerate(report.get("shapes", {}).items()):
        yield f"  arr_{index}: {printable(name)} {tuple(shape)}"
    if "saved" in report:
        yield f"  saved {printable(report['saved'])}"
