"""What the pixels of masks mean. One mask seldom tells, so it is decided for a whole dataset."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from jaxnn.errors import Error, located, note, require

UNLABELLED = _WHITE = 255
Color = tuple[int, ...]
_VOC_UNLABELLED = 224, 224, 192
_BLACK_AND_WHITE = frozenset({(0, 0, 0), (255, 255, 255)})
_DARK = 64
"""Shades below this are not chosen to be seen, and so are class numbers."""
_BRIGHT, _MOST_BRIGHT_CLASSES = 200, 8


@dataclass(frozen=True)
class Swatches:
    """The different values in one mask."""

    path: Path
    size: tuple[int, ...]
    codes: np.ndarray
    """As `codes_of` gives them, sorted."""
    colors: np.ndarray
    """`(n, 4)`: the red, green, blue and alpha of each."""
    has_palette: bool
    has_alpha: bool
    is_soft: bool = False
    """Whether its levels between 0 and 255 lie on edges, and do not fill regions."""

    @cached_property
    def inks(self) -> set[Color]:
        """The colours that can be seen."""
        return set(map(tuple, self.colors[self.colors[:, 3] > 0, :3].tolist()))

    @property
    def is_stencil(self) -> bool:
        """Whether it has one colour, which is no class number, and so is drawn in its alpha."""
        if len(self.inks) != 1 or self.colors[:, 3].min() == _WHITE:
            return False
        (ink,) = self.inks
        if len(set(ink)) == 1:
            return not 0 < ink[0] < _DARK
        return not (self.has_palette and self.codes[0] == self.colors[0, 3] == 0)


def codes_of(picture: Image.Image) -> np.ndarray:
    """A number for each pixel of the upright mask: its index, its shade or its packed colour."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode not in ("P", "L", "F") and not picture.mode.startswith("I"):
        return np.asarray(picture.convert("RGBA")).view("<u4")[..., 0]
    return np.asarray(picture)


def swatches_of(path: Path) -> Swatches:
    with located(path):
        try:
            with Image.open(path) as file:
                problem = "is a JPEG, which blurs class numbers: save masks as PNG"
                require(file.format not in ("JPEG", "MPO"), problem)
                pixels = codes_of(file)
                codes = np.unique(pixels)
                kind = file.mode == "P", file.has_transparency_data
                mask = Swatches(path, pixels.shape, codes, _colors(file, codes), *kind)
        except (ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise Error(f"is a damaged image ({error})") from None
    levels = mask.colors[:, 3 if mask.is_stencil else 0] * (mask.colors[:, 3] > 0)
    between = np.isin(pixels[1:, 1:], codes[(levels > 0) & (levels < _WHITE)])
    is_flat = (pixels[1:, 1:] == pixels[:-1, 1:]) & (pixels[1:, 1:] == pixels[1:, :-1])
    return replace(mask, is_soft=bool(2 * is_flat[between].sum() <= between.sum()))


def _colors(file: Image.Image, codes: np.ndarray) -> np.ndarray:
    if file.mode == "P":
        strip = file.crop((0, 0, len(codes), 1))
        strip.frombytes(codes.tobytes())
        return np.asarray(strip.convert("RGBA"))[0]
    if codes.dtype == "<u4":
        return codes.view(np.uint8).reshape(-1, 4)
    shades = np.where(codes.astype(float) == 2**16 - 1, _WHITE, codes)
    require(np.isin(shades, np.arange(256)).all(), "needs whole class numbers from 0 to 255")
    return np.column_stack([shades, shades, shades, np.full(len(codes), _WHITE)]).astype(np.uint8)


def meanings(
    masks: Sequence[Swatches], count: int, legend: Mapping[Color, int]
) -> tuple[list[np.ndarray], bool]:
    """The class of each code of each mask, and whether they only tell an object from the rest.

    `count` is the number of classes that have names, and `legend` has their colours, if any.
    """
    inks = set[Color]().union(*(mask.inks for mask in masks))
    is_gray = all(len(set(ink)) == 1 for ink in inks)
    if legend and not (is_gray and inks - legend.keys()):
        return [_by_legend(mask, legend) for mask in masks], False
    if (stencils := [mask for mask in masks if mask.is_stencil]) and len(inks) == 1:
        note(f"masks such as {stencils[0].path} are drawn in alpha: what is opaque is class 1")
        values = [m.colors[:, 3] if m.has_alpha else _shades(m) for m in masks]
    elif any(m.has_palette for m in masks) and not (is_gray and _are_meant(masks, inks, count)):
        _check_palettes(masks, inks)
        values = [m.codes if m.has_palette else _shades(m) for m in masks]
    else:
        values = [
            m.colors[:, 3] if m.is_stencil and inks <= _BLACK_AND_WHITE else _shades(m)
            for m in masks
        ]
    return _of_numbers(masks, values, count)


def _by_legend(mask: Swatches, legend: Mapping[Color, int]) -> np.ndarray:
    known = {_VOC_UNLABELLED: UNLABELLED, **legend}
    colors = list(map(tuple, mask.colors[:, :3].tolist()))
    if unknown := [color for color in colors if color not in known]:
        raise Error(f"{mask.path}: has the colour {unknown[0]}, which labelmap.txt lacks")
    return np.array([known[color] for color in colors])


def _are_meant(masks: Sequence[Swatches], inks: set[Color], count: int) -> bool:
    """Whether a gray palette's shades count, since a program has chosen the indices to suit it."""
    between = {ink[0] for ink in inks} - {0, _WHITE}
    if any(len(np.unique(mask.colors, axis=0)) < len(mask.codes) for mask in masks):
        return False
    if not between:
        return count <= 2
    return max(between) < _DARK or _is_smoothed(masks, between, count)


def _is_smoothed(masks: Sequence[Swatches], between: set[int], count: int) -> bool:
    if max(between, default=0) < max(count, _DARK):
        return False
    is_ramp = sum(shade >= _BRIGHT for shade in between) > _MOST_BRIGHT_CLASSES
    return is_ramp or all(mask.is_soft for mask in masks)


def _check_palettes(masks: Sequence[Swatches], inks: set[Color]) -> None:
    """Programs that make files smaller choose the indices, and others for each file."""
    seen: dict[Color, tuple[Path, set[int]]] = {}
    advice = "list the colours in a labelmap.txt"
    for mask in (mask for mask in masks if mask.has_palette):
        own = defaultdict(set)
        for code, color in zip(mask.codes.tolist(), mask.colors[:, :3].tolist()):
            own[tuple(color)].add(code)
        for color, codes in own.items():
            path, first = seen.setdefault(color, (mask.path, codes))
            problem = f"{mask.path}: the colour {color} is class {min(codes)} by its palette"
            if any(color) and not codes & first:
                raise Error(f"{problem}, and class {min(first)} by that of {path}: {advice}")
            if not any(color) and len(inks) == 2 and not codes & {0, UNLABELLED}:
                raise Error(f"{problem}, but as black it may be the background: {advice}")


def _shades(mask: Swatches) -> np.ndarray:
    """What is wholly transparent is the background."""
    if any(len(set(ink)) > 1 for ink in mask.inks):
        advice = "save class numbers or a palette, or list the colours in a labelmap.txt"
        raise Error(f"{mask.path}: has colours: {advice}")
    return np.where(mask.colors[:, 3] > 0, mask.colors[:, 0], 0)


def _of_numbers(
    masks: Sequence[Swatches], values: list[np.ndarray], count: int
) -> tuple[list[np.ndarray], bool]:
    own = {mask.path: set(each.tolist()) for mask, each in zip(masks, values)}
    between = set[int]().union(*own.values()) - {0, _WHITE}
    if not between or _is_smoothed(masks, between, count):
        if between:
            note(f"masks such as {masks[0].path} are smoothed: a shade from 128 is class 1")
        return [each > _WHITE // 2 for each in values], True
    white = [path for path, each in own.items() if each == {0, _WHITE}]
    if between == {1} and white and not any({1, _WHITE} <= each for each in own.values()):
        other = next(path for path, each in own.items() if 1 in each)
        raise Error(
            f"{white[0]}: its 255 may be class 1, or mean that pixels are unlabelled, since "
            f"{other} has class 1 as 1: save all masks in one way"
        )
    return values, False
