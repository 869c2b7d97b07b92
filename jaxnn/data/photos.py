"""Photos: finding their files, and reading them as RGB bytes."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from jaxnn.errors import Error, located, quoted, warn

_SUFFIXES = (
    ".jpg .jpeg .jpe .jfif .mpo .png .apng .bmp .dib .gif .webp .avif .tif .tiff .tga .jp2 "
    ".ppm .pgm .pbm .pnm"
)
_UNREAD_SUFFIXES = (
    ".heic .heif .jxl .exr .hdr .dcm .psd .svg .dng .cr2 .cr3 .nef .arw .orf .raf .rw2"
)


def load(path: str | os.PathLike[str]) -> np.ndarray:
    """A photo as RGB bytes, turned upright as its EXIF data say.

    Deeper pixels are scaled to bytes. Transparency is dropped, unless it is what draws the picture.
    """
    return load_reduced(path, None)


def load_reduced(path: str | os.PathLike[str], side: int | None) -> np.ndarray:
    """As `load`, but a JPEG is decoded at a fraction of its size if it then keeps such a side."""
    with located(path):
        try:
            with Image.open(path) as file:
                if side:
                    file.draft(None, (side, 1) if file.width > file.height else (1, side))
                photo = ImageOps.exif_transpose(file)
            if photo.mode.startswith(("I", "F")):  # Pillow would clip it instead of scaling it.
                photo = Image.fromarray(_as_bytes(np.asarray(photo), path))
            if photo.has_transparency_data:
                return _flattened(np.asarray(photo.convert("RGBA")))
            return np.asarray(photo.convert("RGB"))
        except UnidentifiedImageError:
            raise Error("is not an image, or is one of a kind that Pillow does not read") from None
        except (ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise Error(f"is a damaged image ({error})") from None


def _as_bytes(pixels: np.ndarray, path: object) -> np.ndarray:
    """By the usual range of the type if the values use it, and otherwise by their own."""
    known = pixels[np.isfinite(pixels)].astype(float)
    low, high = float(known.min(initial=np.inf)), float(known.max(initial=-np.inf))
    if pixels.dtype.kind != "f" and low >= 0 and 2**13 <= high < 2**16:
        return (pixels >> 8).astype(np.uint8)
    if pixels.dtype.kind == "f" and low >= 0 and 1 / 8 <= high <= 1:
        low, high = 0, 1
    elif high > low:
        warn(f"{path}: its values, {low:g} to {high:g}, are stretched from black to white")
    else:
        return np.nan_to_num(pixels).clip(0, 255).astype(np.uint8)
    return np.rint(np.nan_to_num((pixels - low) / (high - low)).clip(0, 1) * 255).astype(np.uint8)


def _flattened(pixels: np.ndarray) -> np.ndarray:
    """As OpenCV does, this drops the alpha channel. Ink of one colour gets a background instead."""
    colors, alpha = pixels[..., :3], pixels[..., 3:] / 255
    if np.ptp(colors, (0, 1)).max() > 8 or not np.ptp(alpha):
        return colors.copy()
    background = 255 if colors.mean() < 128 else 0
    return np.rint(colors * alpha + background * (1 - alpha)).astype(np.uint8)


def files_in(folder: Path, also: Sequence[str] = ()) -> list[Path]:
    """The photos in and below a folder, by their suffixes in any case, and through links.

    Hidden files are left out, and those of formats that cannot be read are named in a warning.
    """
    return photos_among(visible_files(folder), also)


def visible_files(folder: Path) -> list[Path]:
    """Those of any kind in and below a folder, sorted."""
    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=_skip, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # A link may lead back up.
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if name[0] != ".")
        files += [Path(parent, name) for name in names if name[0] != "."]
    return sorted(files)


def photos_among(files: Sequence[Path], also: Sequence[str] = ()) -> list[Path]:
    suffixes, unreadable = {*_SUFFIXES.split(), *also}, set(_UNREAD_SUFFIXES.split())
    if unread := [str(path) for path in files if path.suffix.lower() in unreadable]:
        warn(f"{quoted(unread, 3)}: skipped, as Pillow does not read the format: convert to JPEG")
    return [path for path in files if path.suffix.lower() in suffixes]


def _skip(error: OSError) -> None:
    warn(f"{error.filename}: {error.strerror}; it is skipped")
