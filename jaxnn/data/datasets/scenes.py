"""Photos with their boxes, whichever format they were read from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from jaxnn.data.datasets.dataset import Dataset, classes_of
from jaxnn.data.datasets.files import counted, readable
from jaxnn.errors import Error, note, quoted, require, warn

_ROUNDING = 0.02
"""By which a corner may move when it is converted to another format, as a share of the side."""
_SLACK = 0.1
"""A box may reach so far beyond its photo, as a share of the side, and is then clipped."""
_TRANSPOSING = 5, 6, 7, 8
_ORIENTATION = 0x0112


@dataclass(frozen=True)
class Boxes:
    corners: np.ndarray
    """`(n, 4)`: x1, y1, x2, y2 as fractions of the upright photo."""
    classes: np.ndarray
    crowds: np.ndarray
    """Whether each is a region of many objects, in which detections count neither way."""

    def __bytes__(self) -> bytes:
        return self.corners.tobytes() + self.classes.tobytes() + self.crowds.tobytes()


class Row(NamedTuple):
    where: str
    label: int
    box: Sequence[float]
    is_crowd: bool = False


@dataclass
class Scenes:
    """Collects and checks what a reader finds."""

    source: str
    """What was read, for messages."""
    names: list[str]
    is_numbered: bool
    keypoints: int = 0
    examples: dict[Path, Boxes] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)
    clipped: list[str] = field(default_factory=list)
    scaled: list[Path] = field(default_factory=list)

    def add(self, path: Path, rows: Sequence[Row], *, size: Sequence[float] | None = None) -> None:
        """Boxes are fractions, or pixels of the `size` (width, height) that is stated with them."""
        boxes = np.reshape([row.box for row in rows], (-1, 4)).astype(float)
        if size is not None and rows:
            boxes = self._as_fractions(path, rows, boxes, size)
        for row, box in zip(rows, boxes):
            if not (abs(box - 0.5) < 0.5 + _SLACK).all():
                hint = "" if size else "; if it is in pixels, divide it by the photo's size"
                raise Error(f"{row.where}: the box lies far outside its photo{hint}")
        inside = boxes.clip(0, 1)
        kept = _have_area(inside)
        self.dropped += compress((row.where for row in rows), ~kept)
        is_clipped = kept & (abs(inside - boxes) > 1e-4).any(1)
        self.clipped += compress((row.where for row in rows), is_clipped)
        classes = np.array([row.label for row in rows], int)
        crowds = np.array([row.is_crowd for row in rows], bool)
        self.examples[path] = Boxes(inside[kept], classes[kept], crowds[kept])

    def dataset(self, path: Path) -> Dataset:
        examples = [(photo, self.examples[photo]) for photo in readable(list(self.examples))]
        used = Counter(self.names[n] for n in {n for _, y in examples for n in classes_of(y)})
        require(used, f"{path}: has {len(examples)} photos, but no box was found for any")
        require("" not in used, f"{self.source}: a class that has boxes has no name")
        if twins := [name for name, count in used.items() if count > 1]:
            raise Error(f"{self.source}: two classes are called {twins[0]!r}: merge or rename them")
        changes = {"without area are dropped": self.dropped, "are clipped": self.clipped}
        if said := [f"{len(x)} {how} ({quoted(x, 3)})" for how, x in changes.items() if x]:
            warn(f"of the boxes, {', and '.join(said)}")
        if self.scaled:
            note(f"boxes are scaled with photos that were resized: {counted(self.scaled)}")
        if empty := [photo for photo, boxes in examples if not len(boxes.corners)]:
            note(f"photos without boxes are backgrounds: {counted(empty)}")
        return Dataset(path, self.names, examples, self.is_numbered, keypoints=self.keypoints)

    def differing(self, other: "Scenes") -> Path | None:
        """A photo to which the other gives boxes, and not the same ones."""
        for photo in filter(other.examples.__contains__, self.examples):
            ours, theirs = (np.sort(each.examples[photo].corners, 0) for each in (self, other))
            is_same = ours.shape == theirs.shape and np.allclose(ours, theirs, atol=_ROUNDING)
            if theirs.size and not is_same:
                return photo
        return None

    def _as_fractions(
        self, path: Path, rows: Sequence[Row], boxes: np.ndarray, size: Sequence[float]
    ) -> np.ndarray:
        """Boxes were drawn on the upright photo, unless the stated size is the stored one."""
        try:
            with Image.open(path) as photo:
                stored, orientation = photo.size, photo.getexif().get(_ORIENTATION, 1)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            return np.broadcast_to([0.0, 0, 1, 1], boxes.shape)  # The photo will be skipped.
        is_tiny = _have_area(boxes) & (abs(boxes).max(1) <= 1 + _SLACK)
        for row in compress(rows, is_tiny):
            raise Error(
                f"{row.where}: the box {list(row.box)} may be in fractions of the photo, or lie "
                "within its first pixel: give it in pixels, or delete it"
            )
        shown = stored[::-1] if orientation in _TRANSPOSING else stored
        require(np.isfinite(size).all(), f"{rows[0].where}: its photo has the size {list(size)}")
        width, height = size if min(size) > 0 else shown
        fractions = boxes / [width, height, width, height]
        if (width, height) == shown:
            return fractions
        if (width, height) == stored:
            return _turned(fractions, orientation)
        if not abs(width * shown[1] - height * shown[0]) <= max(width, height) + max(shown):
            raise Error(
                f"{rows[0].where}: may be in pixels of the stated size, {width:g} x {height:g}, or "
                f"of {path}, which is {shown[0]} x {shown[1]}: correct the size or the photo"
            )
        self.scaled.append(path)
        return fractions


def _have_area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])


def _turned(fractions: np.ndarray, orientation: int) -> np.ndarray:
    x1, y1, x2, y2 = fractions.T
    left, right = (1 - y2, 1 - y1) if orientation in (6, 7) else (y1, y2)
    top, bottom = (1 - x2, 1 - x1) if orientation in (7, 8) else (x1, x2)
    return np.column_stack([left, top, right, bottom])
