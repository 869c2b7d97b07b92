"""A folder with a folder of images for each class, streamed from disk."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxnn import image
from jaxnn.errors import Error, located, printable, quoted, warn

Sample = tuple[Path, int]
Batch = tuple[np.ndarray, np.ndarray]

_TRAINING = "train", "training"
_VALIDATION = "val", "valid", "validation", "dev", "test", "testing"
"""In the order of preference."""
_VALIDATION_SHARE = 0.1
_LEAST_CROP = 0.88


@dataclass(frozen=True)
class Dataset:
    classes: list[str]
    training: list[Sample]
    validation: list[Sample]
    validation_folder: Path | None


def read_dataset(folder: Path, order: Sequence[str], seed: int) -> Dataset:
    """A folder for each class, or `train/` and `val/` with such folders.

    Classes are sorted, or in `order` if it has just these. Without a folder for validation, each
    class gives a tenth of its images.
    """
    source, held_out = _splits(folder)
    classes = _scan(source, order)
    with located(source):
        if len(classes) < 2:
            raise Error("needs a folder of images for each class, and at least two classes")
        if empty := [name for name, paths in classes.items() if not paths]:
            raise Error(f"has no readable image of the class {quoted(empty)}")
        if not held_out and all(len(paths) == 1 for paths in classes.values()):
            raise Error("needs more than one image of a class, to have one for validation")
    if not held_out:
        return Dataset(list(classes), *_split(list(classes.values()), seed), None)
    others = _scan(held_out, ())
    if unknown := [name for name in others if name not in classes]:
        raise Error(f"{held_out}: has the class {quoted(unknown)}, which {source} lacks")
    training, validation = (
        [(path, label) for label, name in enumerate(classes) for path in each.get(name, ())]
        for each in (classes, others)
    )
    if not validation:
        raise Error(f"{held_out}: needs a folder of images for each class, as in {source}")
    return Dataset(list(classes), training, validation, held_out)


def _subfolders(folder: Path) -> list[Path]:
    with located(folder):
        found = (path for path in folder.iterdir() if path.name[0] != "." and path.is_dir())
        return sorted((p for p in found if p.name != "__MACOSX"), key=lambda path: path.name)


def _splits(folder: Path) -> tuple[Path, Path | None]:
    """The folders to train and to validate on. A `train/` beside `bus/` is just a class."""
    named = {path.name.lower(): path for path in _subfolders(folder)}
    source, held_out = (
        next((named[name] for name in names if name in named), None)
        for names in (_TRAINING, _VALIDATION)
    )
    others = [path.name for name, path in named.items() if name not in _TRAINING + _VALIDATION]
    if not source or (others and not held_out):
        return folder, None
    if others:
        warn(f"{folder}: has a split of its own, so {quoted(others)} is skipped")
    return source, held_out


def _scan(folder: Path, order: Sequence[str]) -> dict[str, list[Path]]:
    """Each class's readable images."""
    names, classes = [path.name for path in _subfolders(folder)], {}
    with ThreadPoolExecutor() as pool:
        for name in order if sorted(order) == names else names:
            paths = image.files_in(folder / name)
            problems = list(pool.map(_problem, paths))
            for problem in filter(None, problems):
                warn(f"{problem}; it is skipped")
            classes[printable(name)] = [p for p, problem in zip(paths, problems) if not problem]
    return classes


def _problem(path: Path) -> str | None:
    try:
        image.load(path)
    except Error as error:
        return str(error)
    return None


def _split(classes: Sequence[Sequence[Path]], seed: int) -> tuple[list[Sample], list[Sample]]:
    """Training and validation samples. Each class gives a tenth, and keeps at least one."""
    rng, training, validation = np.random.default_rng(seed), [], []
    for label, paths in enumerate(classes):
        samples = [(paths[i], label) for i in rng.permutation(len(paths))]
        held = min(max(round(len(paths) * _VALIDATION_SHARE), 1), len(paths) - 1)
        validation += samples[:held]
        training += samples[held:]
    return training, validation


@dataclass(frozen=True)
class Batches:
    """Reads one batch ahead. With a seed, it shuffles and crops at random, in full batches."""

    samples: Sequence[Sample]
    prepare: Callable[[np.ndarray], image.Pixels]
    size: int
    seed: tuple[int, ...] | None = None

    def __len__(self) -> int:
        return -(-len(self.samples) // self.size)

    def __iter__(self) -> Iterator[Batch]:
        order, rng = np.arange(len(self.samples)), None
        if self.seed is not None:
            rng = np.random.default_rng(self.seed)
            order = np.resize(rng.permutation(order), len(self) * self.size)
        with ThreadPoolExecutor(1) as reader:
            ahead = reader.submit(self._read, order[: self.size], rng)
            for start in range(self.size, len(order), self.size):
                batch = ahead.result()
                ahead = reader.submit(self._read, order[start : start + self.size], rng)
                yield batch
            yield ahead.result()

    def _read(self, indices: np.ndarray, rng: np.random.Generator | None) -> Batch:
        paths, labels = zip(*(self.samples[i] for i in indices))
        photos = (_cropped(photo, rng) if rng else photo for photo in map(image.load, paths))
        return np.stack([self.prepare(photo) for photo in photos]), np.array(labels, np.int32)


def _cropped(photo: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """No mirroring, which would turn a b into a d."""
    size = np.ceil(rng.uniform(_LEAST_CROP, 1, 2) * photo.shape[:2]).astype(int)
    top, left = rng.integers(0, photo.shape[:2] - size + 1)
    return photo[top : top + size[0], left : left + size[1]]
