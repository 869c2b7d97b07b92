"""Running a model on each frame of a video."""

import itertools
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from jaxnn.cli.flags import with_flags
from jaxnn.cli.notices import counter
from jaxnn.data import videos
from jaxnn.errors import Error, located
from jaxnn.tasks import pictures
from jaxnn.tasks.task import Report

Save = Callable[[str, Any], str]
Show = Callable[[np.ndarray, Save], tuple[Report, list[str]]]
"""From a photo to its report, and the lines that are printed of that."""


def run_video(path: Path, show: Show, save: Save, stem: Path) -> Report:
    """Writes `STEM.out.mp4`, and a line for each frame to `STEM.out.jsonl`."""
    report: Report = {}
    frames = _readable(path, report)
    if not (first := next(frames, None)):
        return report
    video, results = (Path(f"{stem}.out.{ending}") for ending in ("mp4", "jsonl"))

    def drawn(lines: TextIO, count: Callable[[], None]) -> Iterator[videos.Frame]:
        for index, frame in enumerate(itertools.chain([first], frames)):
            found, picture = _of_frame(frame.pixels, show, partial(_numbered, save, index))
            print(json.dumps({"frame": index, "time": round(frame.time, 6)} | found), file=lines)
            report["frames"] = index + 1
            count()
            yield frame._replace(pixels=picture)

    with located(results):
        results.parent.mkdir(parents=True, exist_ok=True)
        lines = results.open("w", buffering=1)
    with lines, counter("frames") as count:
        videos.write(video, drawn(lines, count), path)
    return report | {"saved": str(video), "results": str(results)}


def _readable(path: Path, report: Report) -> Iterator[videos.Frame]:
    try:
        yield from videos.read(path)
    except Error as error:
        report["error"] = with_flags(error)


def _numbered(save: Save, index: int, ending: str, result: Any) -> str:
    return save(f"frames/{index:06}.{ending}", result)


def _of_frame(photo: np.ndarray, show: Show, save: Save) -> tuple[Report, np.ndarray]:
    """A task that draws no picture has its lines written on the frame."""
    kept = []

    def keep(ending: str, result: Any) -> str:
        if ending != "out.png":
            return save(ending, result)
        kept.append(result)
        return ""

    report, lines = show(photo, keep)
    if not kept:
        return report, pictures.captioned(photo, lines)
    return {key: value for key, value in report.items() if key != "saved"}, kept[0]
