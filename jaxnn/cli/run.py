"""`jaxnn run`."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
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
from jaxnn.core import Names, Shape, calling, state
from jaxnn.errors import Error, located, printable, warn
from jaxnn.loaders import arrays, sounds
from jaxnn.loaders.labels import Labels
from jaxnn.tasks import pictures, streams
from jaxnn.tasks.description import fitted_labels
from jaxnn.tasks.prediction import Predictor
from jaxnn.tasks.readings.reading import Reading
from jaxnn.tasks.results import Prediction

Report = dict[str, Any]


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
    paths = list(samples.expanded(inputs, sounds.SUFFIX))
    runner = _Runner(Predictor(net, size=size, threshold=threshold), top, output)
    if any(map(_is_photo, paths)):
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


def _is_photo(path: Path) -> bool:
    return not (arrays.holds_arrays(path) or sounds.holds_sound(path))


def _read(path: Path) -> Any:
    """The contents, or the error to raise when the file's turn comes."""
    try:
        return sounds.read_sound(path) if sounds.holds_sound(path) else samples.read(path)
    except Error as error:
        return _Unreadable(error)


@dataclass
class _Runner:
    predictor: Predictor
    top: int
    folder: Path
    stems: Names = field(default_factory=Names)
    shown: set[str] = field(default_factory=set)

    def own_size(self, file: tuple[Path, Any]) -> Shape | None:
        """That of a photo that needs a program for it."""
        (path, data), predictor = file, self.predictor
        if isinstance(data, Error) or not _is_photo(path) or predictor.preprocessing.size:
            return None
        with suppress(Error):
            return None if predictor.tiling else data.shape[:2]
        return None

    def report(self, path: Path, data: Any) -> Report:
        if isinstance(data, _Unreadable):
            raise data
        predictor, stem = self.predictor, self.stems.fresh(path.stem)
        is_array = not _is_photo(path)
        try:
            reading, found = self.of_arrays(data) if is_array else predictor.of_photo(data)
        except Error as error:
            # A shape that the net refuses is the fault of the file that gave it.
            if is_array or not predictor.preprocessing.size:
                raise _Unreadable(f"{path}: {error}") from None
            raise
        if str(reading) not in self.shown:
            self.shown.add(str(reading))
            print(f"task: {reading}", file=sys.stderr)
        labels = predictor.net.graph.labels
        names = ("",) * reading.first_class + fitted_labels(labels, reading)
        if reading.task == "classify":
            best = range(len(found.classes))[: self.top]
            return {"classes": [_scored(found, n, names) for n in best]}
        if found.embedding is not None:
            return {"embedding": list(map(_finite, found.embedding))}
        if found.image is not None:
            return {"saved": self.save(f"{stem}.out.png", found.image)}
        if found.boxes is not None:
            items = [self.detection(found, n, names, stem) for n in range(len(found.boxes))]
            report: Report = {"detections": items}
            if len(items) == reading.most_boxes:
                warn(
                    f"{path}: may hold more objects than the {len(items)} that the model itself "
                    "can give: run it on parts of the photo"
                )
        elif found.class_map is not None:
            report = self.mask(found.class_map, names, stem)
        else:  # By position, since a blob's name need not be a harmless file name.
            shapes = {name: list(y.shape) for name, y in zip(predictor.net.outputs, found.outputs)}
            return {"shapes": shapes, "saved": self.save(f"{stem}.out.npz", found.outputs)}
        if not is_array:
            report["saved"] = self.save(f"{stem}.out.png", pictures.drawn(data, found, names))
        return report

    def of_arrays(self, data: Any) -> tuple[Reading, Prediction]:
        graph = (net := self.predictor.net).graph
        if isinstance(data, sounds.Sound):
            return streams.of_sound(net, data)
        with located(graph.source):
            frames = state.as_frames(graph, calling.bind(graph, [data]))
        if not frames:
            return self.predictor.of_arrays(data)
        outputs = streams.over_frames(net, frames)
        return Reading("arrays", f"it streams through {len(outputs[0])} frames"), Prediction(
            outputs
        )

    def detection(self, found: Prediction, n: int, names: Labels, stem: str) -> Report:
        item = _scored(found, n, names) | {"box": np.float64(found.boxes[n]).round(1).tolist()}
        if found.keypoints is not None:
            item["keypoints"] = np.float64(found.keypoints[n]).round(3).tolist()
        if found.corners is not None:
            item["corners"] = np.float64(found.corners[n]).round(1).tolist()
        if found.masks is not None:
            item["mask"] = self.save(f"{stem}.mask{n}.png", found.masks[n])
        return item

    def mask(self, class_map: np.ndarray, names: Labels, stem: str) -> Report:
        classes, counts = np.unique(class_map, return_counts=True)
        shares = Prediction((), classes, counts / class_map.size)
        pixels = class_map.astype(np.uint8 if classes[-1] < 256 else np.uint16)
        return {
            "shares": [_scored(shares, n, names) for n in np.argsort(-counts)],
            "mask": self.save(f"{stem}.mask.png", pixels),
        }

    def save(self, name: str, result: Any) -> str:
        with located(path := self.folder / name):
            self.folder.mkdir(parents=True, exist_ok=True)
            if isinstance(result, np.ndarray):
                Image.fromarray(result).save(path)
            else:
                np.savez(path, *result)
        return str(path)


def _scored(found: Prediction, n: int, names: Labels) -> Report:
    index = int(found.classes[n])
    label = names[index] or None if 0 <= index < len(names) else None
    return {"class": index, "label": label, "score": _finite(found.scores[n])}


def _finite(x: Any) -> float | None:
    """JSON has no NaN."""
    return float(x) if np.isfinite(x) else None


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
    yield from (f"  saved {printable(report[key])}" for key in ("saved", "mask") if key in report)
