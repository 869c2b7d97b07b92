"""`jaxnn run`."""

import json
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import typer
from PIL import Image

from jaxnn.cli import ahead, arguments, frames
from jaxnn.cli.flags import with_flags
from jaxnn.cli.models import described, entry_point
from jaxnn.core import Names, Shape
from jaxnn.data import videos
from jaxnn.errors import Error, located, note, printable, warn
from jaxnn.tasks.description import fitted_labels
from jaxnn.tasks.inputs import PHOTO, kind_of
from jaxnn.tasks.pages import TextReader
from jaxnn.tasks.prediction import Predictor
from jaxnn.tasks.samples import expanded
from jaxnn.tasks.task import TASKS, Report, Sheet, listed


def run(args: arguments.Run) -> None:
    net = entry_point(args.model, args.signature)
    net = described(net, replace(args, labels=None) if args.recognizer else args)
    paths = list(expanded(args.inputs, *videos.SUFFIXES))
    options: Any = {"size": args.size, "threshold": args.threshold}
    if args.recognizer:
        reader = entry_point(args.recognizer, None)
        reader = described(reader, arguments.Described(labels=args.labels))
        runner = _Runner(TextReader(net, reader, **options), args.top, args.output)
    else:
        runner = _Runner(Predictor(net, **options), args.top, args.output)
    if runner.predictor.kind in map(kind_of, paths):
        print(f"input: {runner.predictor.preprocessing}", file=sys.stderr)
    reports = []
    files = ((path, _read(path)) for path in paths)
    for path, data in ahead.prepared(files, runner.own_size, runner.predictor.reading):
        report, lines = runner.of_file(path, data)
        reports.append({"input": str(path)} | report)
        if args.as_json and paths[1:] and sys.stderr.isatty():
            print(f"{len(reports)}/{len(paths)}", end="\r", file=sys.stderr)
        if lines and not args.as_json:
            print(printable(path), *map(printable, lines), sep="\n  ")
        if "error" in report:
            print(f"error: {report['error']}", file=sys.stderr)
    if args.as_json:
        print(json.dumps(reports, indent=2))
    raise typer.Exit(any("error" in report for report in reports))


class _Unreadable(Error):
    """One input is bad, and the others can still be run."""


def _read(path: Path) -> Any:
    """The contents, or the error to raise when the file's turn comes. A video is read then."""
    try:
        return None if videos.holds_video(path) else kind_of(path).files.read(path)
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
        if isinstance(data, np.ndarray) and kind_of(path) == PHOTO:
            with suppress(Error):
                return None if predictor.preprocessing.size or predictor.tiling else data.shape[:2]
        return None

    def of_file(self, path: Path, data: Any) -> tuple[Report, list[str]]:
        """Its report, and the lines that are printed of that."""
        stem = self.folder / self.stems.fresh(path.stem)
        try:
            if isinstance(data, _Unreadable):
                raise data
            if not videos.holds_video(path):
                return self._shown(path, data, partial(_save, stem))
            report = frames.run_video(path, partial(self._shown, path), partial(_save, stem), stem)
            return report, list(listed({key: report[key] for key in report if key != "error"}))
        except _Unreadable as error:
            return {"error": with_flags(error)}, []

    def _shown(self, path: Path, data: Any, save: frames.Save) -> tuple[Report, list[str]]:
        predictor, kind = self.predictor, kind_of(path)
        try:
            reading, found = kind.predict(predictor, data)
        except Error as error:
            # A shape that the net refuses is the fault of the file that gave it.
            if {kind, predictor.kind} != {PHOTO} or not predictor.preprocessing.size:
                raise _Unreadable(f"{path}: {error}") from None
            raise
        note(f"task: {reading}")
        if found.boxes is not None and len(found.boxes) == reading.most_boxes:
            warn(
                f"{path}: may hold more objects than the {reading.most_boxes} that the model "
                "itself can give: run it on parts of the photo"
            )
        names = fitted_labels(predictor.net.graph.labels, reading) or (reading.label,)
        labels = ("",) * reading.first_class + names
        task, photo = TASKS[reading.task], data if kind == PHOTO else None
        report = task.report(found, Sheet(labels, predictor.net.outputs, self.top, photo, save))
        return report, list(task.lines(report))


def _save(stem: Path, ending: str, result: Any) -> str:
    with located(path := Path(f"{stem}.{ending}")):
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(result, np.ndarray):
            Image.fromarray(result).save(path, compress_level=1)  # It takes a third of the time.
        else:
            np.savez(path, *result)
    return str(path)
