"""COCO's JSON, in its own layout or in that of Roboflow, CVAT or Label Studio."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxnn.data.datasets.dataset import in_order
from jaxnn.data.datasets.files import as_path, counted, endings, exists, folders_of, the_one
from jaxnn.data.datasets.scenes import Row, Scenes
from jaxnn.data.datasets.splits import choose, split_of
from jaxnn.errors import Error, located, note, quoted, require

_TRUTHS = {"0": False, "false": False, "none": False, "1": True, "true": True}


def read(root: Path, files: Sequence[Path], split: str) -> Scenes | None:
    if not (file := _file(root, files, split)):
        return None
    with located(file):
        try:
            return _scenes(json.loads(file.read_bytes()), file)
        except json.JSONDecodeError as error:
            raise Error(f"is not JSON ({error})") from None
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            parts = "`images`, `annotations` and `categories`"
            raise Error(f"is not COCO's JSON, with {parts} ({error!r})") from None


def _file(root: Path, files: Sequence[Path], split: str) -> Path | None:
    """A split is named by a word of the file's name, or by its folder."""
    found = [file for file in files if file.suffix.lower() == ".json"]
    if found == [root]:
        return root
    found = [
        x for x in found if all(n == "annotations" or split_of(n) for n in folders_of(x, root))
    ]
    found = [x for x in found if x.name.startswith("instances_")] or [*filter(_may_be_coco, found)]
    named = defaultdict(list)
    for file in found:
        words = *folders_of(file, root), *re.split(r"[-_. ]", file.stem)
        named[next(filter(split_of, words), "")].append(file)
    found = named[name] if (name := choose(root, named, split)) else found
    require(not found[1:], f"{root}: may be read from any of {quoted(map(str, found))}: name one")
    return found[0] if found else None


def _may_be_coco(file: Path) -> bool:
    """One that an export left empty or cut short must be reported, and not passed over."""
    content = file.read_bytes()
    return b'"images"' in content or not content.rstrip().endswith((b"}", b"]"))


def _scenes(document: Any, file: Path) -> Scenes:
    images, categories = _by_id(document, "images"), _categories(document)
    names = ["" if x["name"] is None else str(x["name"]).strip() for x in categories.values()]
    scenes = Scenes(str(file), names, is_numbered=True)
    numbers, rows = {key: number for number, key in enumerate(categories)}, defaultdict(list)
    for count, each in enumerate(document["annotations"], 1):
        where = f"annotation {each['id']!r}" if "id" in each else f"annotation number {count}"
        category, image = _id(each["category_id"]), _id(each["image_id"])
        with located(where):
            require(category in numbers, f"has the unknown category {category}")
            require(image in images, f"is of the image {image}, which `images` does not list")
            is_crowd = _TRUTHS.get(_id(each.get("iscrowd")).lower())
            require(is_crowd is not None, f"has `iscrowd` {each.get('iscrowd')!r}, not 0 or 1")
            rows[image].append(Row(where, numbers[category], _box(each), bool(is_crowd)))
        scenes.keypoints = max(scenes.keypoints, len(each.get("keypoints") or ()) // 3)
    _check_extents(document["annotations"])
    ids: dict[Path, str] = {}
    places, moved = _places(file), []
    for key, each in images.items():
        photo = _photo(name := each["file_name"], places)
        if (other := ids.setdefault(photo, key)) != key:
            raise Error(f"the images {other} and {key} are both {photo}: keep one")
        if not str(photo).endswith(str(as_path(name))):
            moved.append(photo)
        size = [float(each.get(side) or 0) for side in ("width", "height")]
        scenes.add(photo, rows[key], size=size)
    if moved:
        note(f"{file}: photos that are not at their paths are found near it: {counted(moved)}")
    return scenes


def _id(value: object) -> str:
    """Tools write 7, 7.0 and "7"."""
    return str(value).removesuffix(".0")


def _by_id(document: Any, part: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for each in document[part]:
        if (other := found.setdefault(key := _id(each["id"]), each)) != each:
            names = (x.get("file_name", x.get("name")) for x in (other, each))
            raise Error(f"`{part}` has the id {key} twice, for {quoted(names)}: renumber one")
    return found


def _categories(document: Any) -> dict[str, Any]:
    """In the order of their ids. Roboflow adds a first one that only holds the others."""
    found = _by_id(document, "categories")
    found = {key: found[key] for key in in_order(found)}
    parents = {each.get("supercategory") for key, each in found.items() if key != "0"}
    is_used = any(_id(each["category_id"]) == "0" for each in document["annotations"])
    if "0" in found and found["0"]["name"] in parents and not is_used:
        del found["0"]
    return found


def _box(annotation: Mapping[str, Any]) -> list[float]:
    """An outline without a `bbox` stands for the box around it."""
    try:
        if not annotation.get("bbox"):
            points = np.concatenate(annotation["segmentation"]).astype(float).reshape(-1, 2)
            return [*points.min(0).tolist(), *points.max(0).tolist()]
        x, y, width, height = map(float, annotation["bbox"])
    except (KeyError, TypeError, ValueError):
        raise Error("needs a `bbox` of four numbers: x, y, width and height") from None
    return [x, y, x + width, y + height]


def _check_extents(annotations: Sequence[Any]) -> None:
    """Converters often write two corners as the `bbox`, which its `area` then betrays."""
    rows = [[*x["bbox"], x["area"]] for x in annotations if x.get("bbox") and x.get("area")]
    x, y, width, height, area = np.array(rows, float).reshape(-1, 5).T
    if np.allclose((width - x) * (height - y), area) and not np.allclose(width * height, area):
        raise Error(
            f"the `bbox` {rows[0][:4]} should be x, y, width and height, but by every `area` it "
            "is two corners: correct the boxes or the areas"
        )


def _places(file: Path) -> list[list[Path]]:
    """Where its photos may be, the likeliest first. Those in one list are equally likely."""
    own = file.stem.rpartition("_")[2]
    levels = (own, f"images/{own}", f"{own}/images"), ("", "images", "JPEGImages", "data")
    bases = file.parent, file.parent.parent if file.parent.name else file.parent / ".."
    return [[base / x for x in level if (base / x).is_dir()] for base in bases for level in levels]


def _photo(name: str, places: Sequence[Sequence[Path]]) -> Path:
    """A name may be a path on another machine, so its endings are tried after it."""
    for ending in as_path(name), *endings(name):
        for folders in places:
            if found := [*dict.fromkeys(filter(exists, (x / ending for x in folders)))]:
                return the_one(found, f"the photo {name!r}")
    raise Error(f"names the photo {name!r}, which is not near it")
