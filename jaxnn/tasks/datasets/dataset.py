"""Photos with the truth about each, and the ways in which datasets name their splits."""

import hashlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, SupportsBytes

from jaxnn.errors import Error, located, warn
from jaxnn.loaders.photos import load_reduced

SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test",)}
_READERS = 4
Example = tuple[Path, Any]


class MissingSplitError(Error):
    """A dataset has splits, but not the one that was asked for."""


@dataclass(frozen=True)
class Dataset:
    """One split. The truth about a photo is a class, its `Boxes`, its `Mask` or None."""

    path: Path
    names: list[str]
    examples: list[Example]
    is_numbered: bool = True
    """Whether the dataset gives its classes an order."""
    numbers: tuple[int, ...] | None = None
    """A model's number for each class, once the two have been matched."""

    def fingerprint(self) -> bytes:
        """It changes with the names, the photos and the truth about them, but not their place."""
        found = hashlib.sha256(repr(self.names).encode())
        for photo, truth in self.examples:
            found.update(photo.read_bytes())
            found.update(bytes(truth) if isinstance(truth, SupportsBytes) else b"%r" % (truth,))
        return found.digest()

    def thinned(self, most: int) -> Self:
        """With at most so many examples, spread evenly."""
        return replace(self, examples=self.examples[:: -(-len(self.examples) // most)])


def classes_of(truth: Any) -> set[int]:
    return {truth} if isinstance(truth, int) else set(map(int, truth.classes))


def in_order(names: Iterable[str]) -> list[str]:
    """Sorted, and by their values if they are all numbers.

    >>> in_order(["10", "2", "1"])
    ['1', '2', '10']
    """
    ordered = sorted(names)
    return sorted(ordered, key=float) if all(map(str.isdecimal, ordered)) else ordered


def subfolders(folder: Path) -> list[Path]:
    with located(folder):
        found = (path for path in folder.iterdir() if path.name[0] != "." and path.is_dir())
        return sorted((p for p in found if p.name != "__MACOSX"), key=lambda path: path.name)


def split_folder(folder: Path, split: str) -> Path:
    """The folder itself, if it has no splits. A `train/` beside `bus/` is just a class."""
    named = {path.name.lower(): path for path in subfolders(folder)}
    splits = named.keys() & {name for names in SPLITS.values() for name in names}
    if not splits or (len(splits) == 1 and len(named) > 1):
        return folder
    if found := next((named[name] for name in SPLITS[split] if name in named), None):
        return found
    raise MissingSplitError(f"{folder}: has no folder for the split {split!r}")


def listed(folder: Path, split: str) -> list[str] | None:
    """The stems in one of Pascal VOC's lists. None if there is no such folder."""
    if not folder.is_dir():
        return None
    for name in (*SPLITS[split], *["trainval"] * (split == "train")):
        if (path := folder / f"{name}.txt").exists():
            return lines_of(path)
    raise MissingSplitError(f"{folder}: has no {split}.txt")


def text_of(path: Path) -> str:
    with located(path):
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeError:
            raise Error("is not UTF-8 text") from None


def lines_of(path: Path) -> list[str]:
    return list(filter(None, map(str.strip, text_of(path).splitlines())))


def readable(photos: Sequence[Path]) -> list[Path]:
    """The others are named now, and not in the middle of the training."""

    def problem_of(path: Path) -> str | None:
        try:
            load_reduced(path, 1)
        except Error as error:
            return str(error)
        return None

    with ThreadPoolExecutor(_READERS) as pool:
        problems = list(pool.map(problem_of, photos))
    for problem in filter(None, problems):
        warn(f"{problem}; it is skipped")
    return [path for path, problem in zip(photos, problems) if not problem]
