"""`jaxnn run`."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from PIL import Image

from jaxnn.cli import ahead, samples
from jaxnn.cli.flags import with_flags
from jaxnn.cli.options import (
    Anchors,
    Bgr,
    LabelsFile,
    Mean,
    Model,
    Norm,
    SampleRate,
    Signature,
    Size,
    Task,
    described,
    entry_point,
)
from jaxnn.core import Names, Shape
from jaxnn.errors import Error, located, note, printable, warn
from jaxnn.tasks.description import fitted_labels
from jaxnn.tasks.inputs import PHOTO, SOUND, kind_of
from jaxnn.tasks.prediction import Predictor
from jaxnn.tasks.task import TASKS, Report, Sheet


def run(
    model: Model,
    inputs: Annotated[
        list[Path],
        typer.Argument(help="Photos, folders, .wav sounds, .npy arrays, or .npz files by input."),
    ],
    size: Size = None,
    mean: Mean = None,
    norm: Norm = None,
    bgr: Bgr = False,
    labels: LabelsFile = None,
    anchors: Anchors = None,
    task: Task = None,
    signature: Signature = None,
    sample_rate: SampleRate = None,
    top: Annotated[int, typer.Option(min=1, help="How many classes to show.")] = 5,
    threshold: Annotated[float | None, typer.Option(help="The lowest score of a box.")] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The folder for pictures and arrays.")
    ] = Path("jaxnn-output"),
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a JSON list, for scripts.")
    ] = False,
) -> None:
    """Run a model: show its top classes, draw what it finds, or save its output image."""
    net = described(
        entry_point(model, signature), mean, norm, bgr, task, labels, anchors, sample_rate
    )
    paths = list(samples.expanded(inputs, *SOUND.suffixes))
    runner = _Runner(Predictor(net, size=size, threshold=threshold), top, output)
    if PHOTO in map(kind_of, paths):
        print(f"input: {runner.predictor.preprocessing}", file=sys.stderr)
    reports = []
    files = ((path, _read(path)) for path in paths)
    for path, data in ahead.prepared(files, runner.own_size, runner.predictor.reading):
        try:
            reports.append({"input": str(path)} | runner.report(path, data))
        except _Unreadable as error:
            reports.append({"input": str(path), "error": with_flags(error)})
            print(f"error: {with_flags(error)}", file=sys.stderr)
        else:
            if not as_json:
                print("\n".join(_lines(reports[-1])))
    if as_json:
        print(json.dumps(reports, indent=2))
    raise typer.Exit(any("error" in report for report in reports))


class _Unreadable(Error):
    """One input is bad, and the others can still be run."""


def _read(path: Path) -> Any:
    """The contents, or the error to raise when the file's turn comes."""
    try:
        return kind_of(path).read(path)
    except Error as error:
        return _Unreadable(error)


@dataclass
class _Runner:
    predictor: Predictor
    top: int
    folder: Path
    stems: Names = field(default_factory=Names)

    def own_size(self, file: tuple[Path, Any]) -> Shape | None:
        """That of a photo that needs a program for it."""
        (path, data), predictor = file, self.predictor
        if isinstance(data, Error) or kind_of(path) != PHOTO or predictor.preprocessing.size:
            return None
        with suppress(Error):
            return None if predictor.tiling else data.shape[:2]
        return None

    def report(self, path: Path, data: Any) -> Report:
        if isinstance(data, _Unreadable):
            raise data
        predictor, kind = self.predictor, kind_of(path)
        try:
            reading, found = kind.predict(predictor, data)
        except Error as error:
            # A shape that the net refuses is the fault of the file that gave it.
            if kind != PHOTO or not predictor.preprocessing.size:
                raise _Unreadable(f"{path}: {error}") from None
            raise
        note(f"task: {reading}")
        if found.boxes is not None and len(found.boxes) == reading.most_boxes:
            warn(
                f"{path}: may hold more objects than the {reading.most_boxes} that the model "
                "itself can give: run it on parts of the photo"
            )
        labels = ("",) * reading.first_class + fitted_labels(predictor.net.graph.labels, reading)
        photo = data if kind == PHOTO else None
        save = partial(self.save, self.stems.fresh(path.stem))
        sheet = Sheet(labels, predictor.net.outputs, self.top, photo, save)
        return TASKS[reading.task].report(found, sheet)

    def save(self, stem: str, ending: str, result: Any) -> str:
        with located(path := self.folder / f"{stem}.{ending}"):
            self.folder.mkdir(parents=True, exist_ok=True)
            if isinstance(result, np.ndarray):
                Image.fromarray(result).save(path)
            else:
                np.savez(path, *result)
        return str(path)


def _lines(report: Report) -> Iterator[str]:
    yield printable(report["input"])
    for item in report.get("classes", []) + report.get("detections", []) + report.get("shares", []):
        box = f"  {item['box']}" if "box" in item else ""
        name = item["label"] or f"class {item['class']}"
        score = np.nan if item["score"] is None else item["score"]
        yield f"  {score:7.4f}  {printable(name)}{box}"
    if vector := report.get("embedding"):
        yield f"  an embedding of {len(vector)} numbers, which --json prints"
    if report.get("detections") == []:
        yield "  nothing found"
    for index, (name, shape) in enumerate(report.get("shapes", {}).items()):
        yield f"  arr_{index}: {printable(name)} {tuple(shape)}"
    for key, value in report.items():
        if key != "input" and not isinstance(value, list | dict):
            yield f"  {'saved' if key == 'mask' else key} {printable(value)}"
