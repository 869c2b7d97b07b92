"""Pascal VOC's layout: an XML file for each photo, and lists of the photos in each split."""

from pathlib import Path
from xml.etree import ElementTree

from jaxnn import image
from jaxnn.errors import Error, located, require
from jaxnn.tasks.datasets.dataset import listed, split_folder
from jaxnn.tasks.datasets.scenes import Scenes

_PATTERNS = "*.xml", "[Aa]nnotations/*.xml"
_CORNERS = "xmin", "ymin", "xmax", "ymax"


def read(path: Path, split: str) -> Scenes | None:
    if not path.is_dir() or not (files := _annotations(folder := split_folder(path, split))):
        return None
    # Every split has the same classes, whether or not it has a box of each.
    everything = files if folder == path else _annotations(path, "*/")
    names = sorted({_name(each) for file in everything for each in _parsed(file).findall("object")})
    scenes, by_stem = Scenes(names, is_numbered=False), {file.stem: file for file in files}
    inner = folder / "JPEGImages"
    photos = {photo.stem: photo for photo in image.files_in(inner if inner.is_dir() else folder)}
    stems = listed(folder / "ImageSets" / "Main", split)
    for stem in sorted(photos) if stems is None else stems:
        require(stem in photos, f"{folder}: lists {stem!r} for {split}, but has no such photo")
        if file := by_stem.get(stem):
            _add(scenes, photos[stem], file)
        else:
            scenes.add(photos[stem], [])
    return scenes


def _annotations(folder: Path, prefix: str = "") -> list[Path]:
    found = (file for pattern in _PATTERNS for file in folder.glob(prefix + pattern))
    return sorted(file for file in found if file.name[0] != ".")


def _add(scenes: Scenes, photo: Path, file: Path) -> None:
    root, rows = _parsed(file), []
    try:
        size = [float(root.findtext(f"size/{side}") or 0) for side in ("width", "height")]
        for number, each in enumerate(root.findall("object"), 1):
            box = [float(each.findtext(f"bndbox/{key}") or "") for key in _CORNERS]
            rows.append((f"{file}: object {number}", scenes.names.index(_name(each)), box, False))
    except ValueError:
        raise Error(f"{file}: has a size or a corner that is missing, or is no number") from None
    scenes.add(photo, rows, size=size)


def _name(element: ElementTree.Element) -> str:
    return (element.findtext("name") or "").strip()


def _parsed(file: Path) -> ElementTree.Element:
    with located(file):
        try:
            return ElementTree.parse(file).getroot()
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            raise Error(f"is not XML ({error})") from None
