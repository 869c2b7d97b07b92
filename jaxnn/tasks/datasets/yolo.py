"""Ultralytics' `data.yaml`, with a text file of boxes for each photo. `download:` is never run."""

from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import yaml

from jaxnn import image
from jaxnn.errors import Error, Limit, located, require
from jaxnn.tasks.datasets.dataset import SPLITS, MissingSplitError, lines_of, text_of
from jaxnn.tasks.datasets.scenes import Scenes


def read(path: Path, split: str) -> Scenes | None:
    files = sorted(path.glob("data.y*ml")) or sorted(path.glob("*.y*ml")) or [path]
    if (file := files[0]).suffix.lower() not in (".yaml", ".yml"):
        return None
    text = text_of(file)
    with located(file):
        require(len(files) == 1, "is one of several YAML files: name the dataset's")
        Limit.YAML_BYTES.check(len(text))
        try:
            document = yaml.load(text, yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            raise Error(f"is not YAML ({error})") from None
        require(isinstance(document, dict), "needs `names`, `train` and `val`")
        scenes = Scenes(_names(document), is_numbered=True)
        entries = next((document[key] for key in SPLITS[split] if document.get(key)), None)
        if not entries:
            raise MissingSplitError(f"has no `{split}`")
        root, photos = document.get("path", ""), []
        for entry in entries if isinstance(entries, list) else [entries]:
            require(isinstance(entry, str) and isinstance(root, str), "needs paths as plain text")
            photos += _photos(_found(file.parent, root, entry))
    for photo in photos:
        scenes.add(
            photo, list(_rows(_labels_of(photo), len(scenes.names), "kpt_shape" in document))
        )
    return scenes


def _names(document: dict[str, Any]) -> list[str]:
    names = document.get("names")
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
        raise Error("needs `names`, a list or a map from 0, 1 and so on")
    return names


def _found(folder: Path, root: str, entry: str) -> Path:
    """A path may be another machine's, or start with Roboflow's `../`, so its ends are tried."""
    whole = PureWindowsPath(root, entry)
    require(str(whole).isprintable(), f"names the impossible path {entry!r}")
    parts = whole.parts[bool(whole.anchor) :]
    options = [folder / root / entry, *(folder.joinpath(*parts[n:]) for n in range(len(parts)))]
    inside = [path for path in options if path.resolve().is_relative_to(folder.resolve())]
    if found := next(filter(Path.exists, inside + options), None):
        return found
    raise Error(f"names {entry!r}, which is neither there nor within {str(folder)!r}")


def _photos(path: Path) -> list[Path]:
    if path.is_dir():
        return image.files_in(path)
    return [_found(path.parent, "", line) for line in lines_of(path)]


def _labels_of(photo: Path) -> Path:
    parts = list(photo.with_suffix(".txt").parts)
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    return Path(*parts) if Path(*parts).exists() else photo.with_suffix(".txt")


def _rows(
    path: Path, classes: int, has_keypoints: bool
) -> Iterator[tuple[object, int, Sequence[float], bool]]:
    """A photo without a file is a background. An outline stands for the box around it."""
    for number, line in enumerate(text_of(path).splitlines() if path.exists() else (), 1):
        if not line.strip():
            continue
        with located(where := f"{path}: line {number}"):
            try:
                label, *values = map(float, line.split())
            except ValueError:
                raise Error("must hold numbers, with decimal points and between spaces") from None
            values = values[:4] if has_keypoints else values
            require(
                len(values) == 4 or (len(values) > 5 and len(values) % 2 == 0),
                "must be a class, and then x, y, width and height",
            )
            require(
                label in range(classes), f"has the class {label:g}, but there are {classes} names"
            )
        points = np.reshape(values, (-1, 2))
        ends = (
            (points[0] - points[1] / 2, points[0] + points[1] / 2)
            if len(values) == 4
            else (points.min(0), points.max(0))
        )
        yield where, int(label), np.concatenate(ends).tolist(), False
