"""Photos with their boxes, whichever format they were read from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from jaxnn.errors import Error, warn
from jaxnn.tasks.datasets.dataset import Dataset, Example, readable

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


@dataclass
class Scenes:
    """Collects and checks what a reader finds."""

    names: list[str]
    is_numbered: bool
    examples: list[Example] = field(default_factory=list)
    dropped: int = 0
    clipped: int = 0

    def add(
        self,
        path: Path,
        rows: Sequence[tuple[object, int, Sequence[float], bool]],
        *,
        size: Sequence[float] | None = None,
    ) -> None:
        """Each row has where it was read, a class, a box and whether it is a crowd.

        Boxes are fractions, or pixels of the `size` (width, height) that the annotation states.
        """
        boxes = np.reshape([box for _, _, box, _ in rows], (-1, 4)).astype(float)
        if size is not None and rows:
            boxes = _upright(path, boxes, size)
        for (where, *_), box in zip(rows, boxes):
            if not (abs(box - 0.5) < 0.5 + _SLACK).all():
                hint = "" if size else "; if it is in pixels, divide it by the photo's size"
                raise Error(f"{where}: the box lies far outside its photo{hint}")
        inside = boxes.clip(0, 1)
        kept = (inside[:, 2:] > inside[:, :2]).all(1)
        self.dropped += int((~kept).sum())
        self.clipped += int((kept & (abs(inside - boxes) > 1e-4).any(1)).sum())
        classes, crowds = (
            np.array([row[i] for row in rows], kind)[kept] for i, kind in ((1, int), (3, bool))
        )
        self.examples.append((path, Boxes(inside[kept], classes, crowds)))

    def dataset(self, path: Path) -> Dataset:
        whole = set(readable([photo for photo, _ in self.examples]))
        self.examples = [example for example in self.examples if example[0] in whole]
        if not any(len(boxes.corners) for _, boxes in self.examples):
            raise Error(f"{path}: has {len(self.examples)} photos, but no box was found for any")
        if self.dropped or self.clipped:
            warn(
                f"{path}: of its boxes, {self.dropped} without area are dropped, and "
                f"{self.clipped} are clipped to their photo"
            )
        return Dataset(path, self.names, self.examples, self.is_numbered)


def _upright(path: Path, boxes: np.ndarray, size: Sequence[float]) -> np.ndarray:
    """Boxes were drawn on the upright photo, unless the stated size is that of the stored one."""
    try:
        with Image.open(path) as photo:
            stored, orientation = photo.size, photo.getexif().get(_ORIENTATION, 1)
    except (OSError, Image.DecompressionBombError):
        return np.broadcast_to([0.0, 0, 1, 1], boxes.shape)  # The photo will be skipped.
    is_turned = orientation in _TRANSPOSING
    shown = stored[::-1] if is_turned else stored
    fractions = boxes / np.tile(size if min(size) > 0 else shown, 2)
    if not is_turned or tuple(size) != stored or stored == shown:
        return fractions
    x1, y1, x2, y2 = fractions.T
    left, right = (1 - y2, 1 - y1) if orientation in (6, 7) else (y1, y2)
    top, bottom = (1 - x2, 1 - x1) if orientation in (7, 8) else (x1, x2)
    return np.column_stack([left, top, right, bottom])
