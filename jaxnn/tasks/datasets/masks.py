"""Photos with a picture of the class of each pixel: `images/` and `masks/`, or Pascal VOC's."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from jaxnn import image
from jaxnn.errors import Error, located, require
from jaxnn.loaders.labels import read_labels
from jaxnn.tasks.datasets.dataset import Dataset, listed, split_folder, subfolders

UNLABELLED = 255
_PHOTOS = "images", "imgs", "jpegimages"
_MASKS = "masks", "segmentationclass", "annotations", "labels"


@dataclass(frozen=True)
class Mask:
    path: Path
    classes: tuple[int, ...]
    """Those that occur in it."""
    white_is_one: bool = False

    def load(self) -> np.ndarray:
        pixels = _pixels(self.path)
        return pixels.clip(max=1) if self.white_is_one else pixels

    def __bytes__(self) -> bytes:
        return self.path.read_bytes()


def read(path: Path, split: str) -> Dataset:
    """Its names are those of a `labels.txt` or `classes.txt` in it, if it has one."""
    photos, masks = _folders(path, split)
    by_stem = {_key(file, masks): file for file in image.files_in(masks)}
    files = image.files_in(photos)
    if (stems := listed(path / "ImageSets" / "Segmentation", split)) is not None:
        files = [file for file in files if file.stem in stems]
    examples = []
    for photo in files:
        if not (file := by_stem.get(_key(photo, photos))):
            raise Error(f"{photo}: has no mask in {masks}")
        pixels, size = _pixels(file), image.load(photo).shape[:2]
        require(pixels.shape == size, f"{file}: has the size {pixels.shape}, and its photo {size}")
        examples.append((photo, Mask(file, tuple(np.setdiff1d(pixels, UNLABELLED).tolist()))))
    if all(set(mask.classes) <= {0, UNLABELLED} for _, mask in examples):  # Black and white.
        examples = [
            (
                photo,
                Mask(mask.path, tuple(np.unique(_pixels(mask.path).clip(max=1)).tolist()), True),
            )
            for photo, mask in examples
        ]
    lists = [file for name in ("labels.txt", "classes.txt") if (file := path / name).exists()]
    with located(lists[0] if lists else path):
        return Dataset(path, list(read_labels(lists[0])) if lists else [], examples)


def classes_in(dataset: Dataset) -> set[int]:
    return {index for _, mask in dataset.examples for index in mask.classes} - {UNLABELLED}


def check_classes(dataset: Dataset, count: int) -> None:
    for _, mask in dataset.examples:
        if (most := max({0, *mask.classes} - {UNLABELLED})) >= count:
            raise Error(f"{mask.path}: has the class {most}, but there are {count}, from 0")


def _key(file: Path, folder: Path) -> Path:
    return file.relative_to(folder).with_suffix("")


def _folders(path: Path, split: str) -> list[Path]:
    """A split may be the outer or the inner folder."""
    named = {each.name.lower(): each for each in subfolders(split_folder(path, split))}
    found = [next((named[n] for n in names if n in named), None) for names in (_PHOTOS, _MASKS)]
    require(all(found), f"{path}: needs `images/` and `masks/`, with files of the same names")
    return [split_folder(each, split) for each in found if each]


def _pixels(path: Path) -> np.ndarray:
    with located(path), Image.open(path) as file:
        require(file.format != "JPEG", "is a JPEG, which blurs class numbers: save masks as PNG")
        pixels = np.atleast_3d(np.asarray(ImageOps.exif_transpose(file)))
        shades = pixels[..., :3] if pixels.shape[-1] > 2 else pixels[..., :1]
        require((shades == shades[..., :1]).all(), "has colours: save class numbers, or a palette")
        require(0 <= shades.min() <= shades.max() < 256, "needs class numbers from 0 to 255")
    return shades[..., 0].astype(np.uint8)
