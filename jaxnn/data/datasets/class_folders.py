"""A folder with a folder of images for each class."""

import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np

from jaxnn.data.datasets.dataset import Dataset, Example, in_order
from jaxnn.data.datasets.files import counted, readable, skip, subfolders
from jaxnn.data.datasets.splits import MissingSplitError, split_folder
from jaxnn.data.photos import photos_among, visible_files
from jaxnn.errors import Error, located, note, printable, quoted, require

_VALIDATION_SHARE = 0.1


def read(path: Path, split: str) -> Dataset:
    classes = _scan(folder := split_folder(path, split), ())
    require(any(classes.values()), f"{folder}: needs a folder of images for each class")
    examples = [(photo, label) for label, photos in enumerate(classes.values()) for photo in photos]
    return Dataset(path, list(classes), examples, is_numbered=False)


def for_training(folder: Path, val: Path | None, order: Sequence[str], seed: int) -> list[Dataset]:
    """A folder for each class, or `train/` and `val/` with such folders.

    Classes are sorted, or in `order` if it has just these. Without a folder for validation, each
    class gives a tenth of its images.
    """
    source = split_folder(folder, "train")
    held_out = split_folder(val, "val") if val else _held_out(folder)
    classes = _scan(source, order)
    with located(source):
        if len(classes) < 2:
            raise Error("needs a folder of images for each class, and at least two classes")
        if empty := [name for name, paths in classes.items() if not paths]:
            raise Error(f"has no readable image of the class {quoted(empty)}")
        if not held_out and all(len(paths) == 1 for paths in classes.values()):
            raise Error("needs more than one image of a class, to have one for validation")
    if not held_out:
        parts = _split([*classes.values()], seed)
        return [Dataset(folder, list(classes), each, is_numbered=False) for each in parts]
    others = _scan(held_out, ())
    if unknown := [name for name in others if name not in classes]:
        raise Error(f"{held_out}: has the class {quoted(unknown)}, which {source} lacks")
    training, validation = (
        [(path, label) for label, name in enumerate(classes) for path in each.get(name, ())]
        for each in (classes, others)
    )
    if not validation:
        raise Error(f"{held_out}: needs a folder of images for each class, as in {source}")
    pairs = (folder, training), (held_out, validation)
    return [Dataset(path, list(classes), each, is_numbered=False) for path, each in pairs]


def _held_out(folder: Path) -> Path | None:
    """The folder to validate on, if the dataset has one."""
    for split in "val", "test":
        with suppress(MissingSplitError):
            return found if (found := split_folder(folder, split)) != folder else None
    return None


def _scan(folder: Path, order: Sequence[str]) -> dict[str, list[Path]]:
    """Each class's readable images."""
    names = in_order(path.name for path in subfolders(folder))
    files = {name: visible_files(folder / name) for name in names}
    photos = {name: photos_among(each) for name, each in files.items()}
    others = sorted({*chain(*files.values())} - {*chain(*photos.values())})
    if any(photos.values()):
        loose = sorted(path for path in folder.iterdir() if path.name[0] != "." and path.is_file())
        skip(photos_among(loose), "photos that are in the folder of no class")
        if others:
            note(f"files that are not photos are left out: {counted(others)}")
    elif others:
        problem = "needs a folder of images for each class, but its files are of other kinds"
        raise Error(f"{folder}: {problem}: {counted(others)}")
    return {
        _label(name): readable(photos[name])
        for name in (order if in_order(order) == names else names)
    }


def _label(name: str) -> str:
    """Wide and unbreakable spaces would be escaped, as control characters are."""
    return printable("".join(" " if unicodedata.category(c) == "Zs" else c for c in name))


def _split(classes: Sequence[Sequence[Path]], seed: int) -> tuple[list[Example], list[Example]]:
    """Training and validation samples. Each class gives a tenth, and keeps at least one."""
    rng, training, validation = np.random.default_rng(seed), [], []
    for label, paths in enumerate(classes):
        samples = [(paths[i], label) for i in rng.permutation(len(paths))]
        held = min(max(round(len(paths) * _VALIDATION_SHARE), 1), len(paths) - 1)
        validation += samples[:held]
        training += samples[held:]
    return training, validation
