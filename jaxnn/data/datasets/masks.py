"""Photos with a picture of the class of each pixel."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from jaxnn.data.datasets import shades
from jaxnn.data.datasets.dataset import Dataset
from jaxnn.data.datasets.files import folders_of, lines_of, names_in, the_one
from jaxnn.data.datasets.pairing import PHOTO_FOLDERS, Photos, paired
from jaxnn.data.datasets.shades import UNLABELLED, Color
from jaxnn.data.datasets.splits import by_list
from jaxnn.data.photos import load, photos_among, visible_files
from jaxnn.errors import Error, located, require

_FOLDERS = "masks", "mask", "segmentationclass", "annotations", "labels"
"""In the order of preference."""
_ENDING = "_mask"
_LISTS = "labelmap.txt", "labels.txt", "classes.txt", "_classes.csv"
_LEGEND_LINE = re.compile(r"([^:]+):\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*(:.*)?")
_OTHER_MASKS = 200
"""Of the other splits, so many have a say in what the pixels mean."""


@dataclass(frozen=True)
class Mask:
    path: Path
    codes: np.ndarray
    meanings: np.ndarray
    """The class of each of the values that the file has."""
    is_binary: bool
    """Whether it only tells an object from the rest, and has no class numbers."""

    @property
    def classes(self) -> set[int]:
        return set(self.meanings.tolist()) - {UNLABELLED}

    def load(self) -> np.ndarray:
        with located(self.path), Image.open(self.path) as file:
            return self.meanings[np.searchsorted(self.codes, shades.codes_of(file))]

    def renumbered(self, numbers: Sequence[int]) -> Self:
        table = np.array([*numbers, *range(len(numbers), UNLABELLED + 1)], np.uint8)
        return replace(self, meanings=table[self.meanings])

    def __bytes__(self) -> bytes:
        return self.path.read_bytes() + self.meanings.tobytes()


def read(root: Path, split: str) -> Dataset:
    files = visible_files(root) if root.is_dir() else []
    photos, masks = _photos_and_masks(root, photos_among(files))
    index, (names, legend) = Photos(root, photos), _classes(files, masks)
    own = paired(
        {x: index.of(x, x.stem) or index.of(x, x.stem.removesuffix(_ENDING)) for x in masks}
    )
    photos = list(by_list(root, files, "segmentation", photos, split))
    require(photos, f"{root}: holds no photos")
    for photo in photos:
        require(photo in own, f"{photo}: has no mask of its name in `masks/`")
    others = sorted(own.keys() - set(photos))
    asked = photos + others[:: len(others) // _OTHER_MASKS + 1]
    swatches = [shades.swatches_of(own[photo]) for photo in asked]
    meanings, is_binary = shades.meanings(swatches, len(names), legend)
    examples = []
    for photo, each, meaning in zip(photos, swatches, meanings):
        size = load(photo).shape[:2]
        require(each.size == size, f"{each.path}: has the size {each.size}, and its photo {size}")
        examples.append((photo, Mask(each.path, each.codes, meaning.astype(np.uint8), is_binary)))
    require(any(map(np.any, meanings)), f"{root}: all of its masks are wholly background")
    return Dataset(root, ["background", *names] if len(names) == 1 else names, examples)


def classes_in(dataset: Dataset) -> set[int]:
    return {index for _, mask in dataset.examples for index in mask.classes}


def check_classes(dataset: Dataset, count: int) -> None:
    for _, mask in dataset.examples:
        if (most := max({0, *mask.classes})) >= count:
            raise Error(f"{mask.path}: has the class {most}, but there are {count}, from 0")


def _photos_and_masks(root: Path, pictures: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Each kind has a folder of its own or, from Roboflow, a mask's name ends in `_mask`."""
    folders = {picture: set(folders_of(picture, root)) for picture in pictures}
    for name in _FOLDERS:
        masks = [picture for picture in pictures if name in folders[picture]]
        photos = [x for x in pictures if folders[x] & PHOTO_FOLDERS and name not in folders[x]]
        if masks and photos:
            return photos, masks
    masks = [picture for picture in pictures if picture.stem.endswith(_ENDING)]
    if not masks and not any(each & PHOTO_FOLDERS for each in folders.values()):
        raise Error(f"{root}: needs `images/` and `masks/`, with files of the same names")
    return [picture for picture in pictures if not picture.stem.endswith(_ENDING)], masks


def _classes(files: Sequence[Path], masks: Sequence[Path]) -> tuple[list[str], dict[Color, int]]:
    """Their names and, if CVAT's `labelmap.txt` is there, the class of each colour."""
    above = {folder for mask in masks for folder in mask.parents}
    if not (near := [file for file in files if file.name in _LISTS and file.parent in above]):
        return [], {}
    maps = [file for file in near if file.name == _LISTS[0]]
    file = the_one(maps or near, "the list of classes")
    if maps:
        return _label_map(file)
    return _table(file) if file.suffix == ".csv" else names_in(file), {}


def _label_map(file: Path) -> tuple[list[str], dict[Color, int]]:
    named: dict[Color, str] = {}
    for line, where in lines_of(file).items():
        if line[0] == "#":
            continue
        if not (match := _LEGEND_LINE.fullmatch(line)):
            raise Error(f"{where}: must be `NAME:RED,GREEN,BLUE::`")
        name, color = match[1].strip(), tuple(map(int, match.groups()[1:4]))
        if (other := named.setdefault(color, name)) != name:
            raise Error(f"{where}: the colour {color} may be {other!r} or {name!r}")
    return list(named.values()), {color: number for number, color in enumerate(named)}


def _table(file: Path) -> list[str]:
    """Roboflow's has a header, and then a number and a name in each row."""
    names: list[str] = []
    for line, where in list(lines_of(file).items())[1:]:
        number, name, *_ = *map(str.strip, *csv.reader([line], skipinitialspace=True)), ""
        if number or name:
            require(name and number == str(len(names)), f"{where}: must be `{len(names)}, NAME`")
            names.append(name)
    return names
