"""Which photo an annotation is of, where names repeat from folder to folder."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath

from jaxnn.data.datasets.files import folders_of, skip, the_one
from jaxnn.errors import Error, located

PHOTO_FOLDERS = frozenset({"jpegimages", "images", "image", "imgs", "img"})


class Photos:
    """The photos below a root, by their names."""

    def __init__(self, root: Path, photos: Sequence[Path]) -> None:
        self._root = root
        self._marks = {photo: set(folders_of(photo, root)) - PHOTO_FOLDERS for photo in photos}
        """The folders that tell a photo from others of its name."""
        self._all_marks = set[str]().union(*self._marks.values())
        self._named: dict[tuple[str, str], list[Path]] = defaultdict(list)
        for photo, marks in self._marks.items():
            for name in photo.stem.lower(), photo.name.lower():
                for mark in "", *marks:
                    self._named[name, mark].append(photo)

    def find(self, place: PurePath, stated: PurePath | None = None) -> Path | None:
        """The photo of an annotation.

        `place` is the annotation's path from the root, less its suffix. `stated` is the path that
        it gives for its photo, which is often out of date, and so only decides between equals.
        """
        marks = {name.lower() for name in place.parent.parts} & self._all_marks
        named = min((self._named[place.name.lower(), mark] for mark in ("", *marks)), key=len)
        said = stated or PurePath()
        fits = {
            photo: (
                place.name in (photo.stem, photo.name),
                photo.parent == self._root / place.parent,
                photo.name == said.name,
                said.parent.name.lower() in self._marks[photo],
                self._marks[photo] == marks,
                "jpegimages" in folders_of(photo, self._root),
            )
            for photo in named
            if marks <= self._marks[photo]
        }
        most = max(fits.values(), default=None)
        best = [photo for photo, fit in fits.items() if fit == most]
        if best[1:]:
            raise Error(f"may be of {best[0]} or of {best[1]}: rename or remove one")
        return best[0] if best else None

    def of(self, file: Path, stem: str, stated: PurePath | None = None) -> Path | None:
        with located(file):
            return self.find(file.relative_to(self._root).parent / stem, stated)


def paired(found: Mapping[Path, Path | None]) -> dict[Path, Path]:
    """From the photo of each annotation, the annotation of each photo."""
    files = defaultdict(list)
    for file, photo in found.items():
        files[photo].append(file)
    skip(files.pop(None, []), "annotations without a photo")
    return {p: the_one(each, f"the annotation of {p}") for p, each in files.items() if p}
