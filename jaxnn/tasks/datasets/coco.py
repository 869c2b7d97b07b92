"""COCO's JSON, in its own layout or in Roboflow's."""

import json
from collections import defaultdict
from pathlib import Path, PureWindowsPath
from typing import Any

from jaxnn.errors import Error, located, require
from jaxnn.tasks.datasets.dataset import SPLITS, MissingSplitError
from jaxnn.tasks.datasets.scenes import Scenes

_PATTERNS = "annotations/instances_{}*.json", "{}/*.json", "annotations/{}*.json", "{}*.json"
_WHOLE = "annotations/*.json", "*.json"


def read(path: Path, split: str) -> Scenes | None:
    files = _files(path, split) if path.is_dir() else [path]
    if not files or files[0].suffix.lower() != ".json":
        return None
    with located(file := files[0]):
        require(len(files) == 1, f"is one of several for `{split}`: name the one to use")
        try:
            return _scenes(json.loads(file.read_bytes()), file)
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
            parts = "`images`, `annotations` and `categories`"
            raise Error(f"is not COCO's JSON, with {parts} ({error!r})") from None


def _files(folder: Path, split: str) -> list[Path]:
    def first(patterns: Any) -> list[Path]:
        return next(filter(None, (sorted(folder.glob(each)) for each in patterns)), [])

    found = {
        key: first(pattern.format(name) for name in names for pattern in _PATTERNS)
        for key, names in SPLITS.items()
    }
    if not found[split] and any(found.values()):
        raise MissingSplitError(f"{folder}: has no JSON file for the split {split!r}")
    return found[split] or first(_WHOLE)


def _scenes(document: Any, file: Path) -> Scenes:
    categories = _categories(document)
    numbers, rows = {each["id"]: n for n, each in enumerate(categories)}, defaultdict(list)
    for each in document["annotations"]:
        where, category = f"annotation {each.get('id')!r}", each["category_id"]
        require(category in numbers, f"{where} has the unknown category {category!r}")
        x, y, width, height = each["bbox"]
        box = [x, y, x + width, y + height]
        rows[each["image_id"]].append((where, numbers[category], box, bool(each.get("iscrowd"))))
    scenes = Scenes([str(each["name"]) for each in categories], is_numbered=True)
    for each in document["images"]:
        size = each.get("width", 0), each.get("height", 0)
        scenes.add(_photo(each["file_name"], file), rows[each["id"]], size=size)
    return scenes


def _categories(document: Any) -> list[Any]:
    """Roboflow adds a first category that only holds the others."""
    categories = sorted(document["categories"], key=lambda each: each["id"])
    used = {each["category_id"] for each in document["annotations"]}
    parents = {each.get("supercategory") for each in categories[1:]}
    holds_others = categories and categories[0]["name"] in parents and 0 not in used
    return categories[1:] if holds_others and categories[0]["id"] == 0 else categories


def _photo(name: str, file: Path) -> Path:
    split = file.stem.removeprefix("instances_")
    for ending in name, PureWindowsPath(name).name:
        for base in file.parent, file.parent.parent:
            for inner in split, f"images/{split}", "images", "":
                if (path := base / inner / ending).is_file():
                    return path
    raise Error(f"names the photo {name!r}, which is not near it")
