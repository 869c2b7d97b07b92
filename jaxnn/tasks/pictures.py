"""Results as pictures."""

import colorsys
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from jaxnn.errors import printable
from jaxnn.tasks.preprocessing import Preprocessing


def caption(item: dict[str, Any]) -> str:
    return printable(item["label"] or f"class {item['class']}")


def with_boxes(photo: np.ndarray, detections: Sequence[dict[str, Any]]) -> Image.Image:
    picture = Image.fromarray(photo)
    draw, unit = ImageDraw.Draw(picture), max(max(picture.size) // 300, 1)
    font = ImageFont.load_default(6 * unit + 6)
    for item in reversed(detections):
        hue = item["class"] * 0.618 % 1  # The golden ratio keeps any few classes apart.
        color = tuple(int(255 * x) for x in colorsys.hsv_to_rgb(hue, 0.7, 1))
        x1, y1, x2, y2 = item["box"]
        draw.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=color, width=unit + 1)
        text = f"{caption(item)[:40]} {item['score']:.2f}"
        _, _, width, height = draw.textbbox((0, 0), text, font)
        left, top = max(min(x1, picture.width - width - 4), 0), max(y1 - height - 2, 0)
        draw.rectangle((left, top, left + width + 4, top + height + 2), fill=color)
        draw.text((left + 2, top), text, "black", font)
    return picture


def as_picture(
    y: np.ndarray, preprocessing: Preprocessing, *, channels_first: bool
) -> Image.Image | None:
    """An output as a photo in the input's own scale, or as a mask, if it has such a shape."""
    y = np.nan_to_num(np.moveaxis(y, 0, -1) if channels_first and y.ndim else y)
    if y.ndim == 2 and y.dtype.kind == "i":  # A class for each pixel.
        y = y[..., None]
    if y.ndim != 3 or y.shape[-1] not in (1, 3) or min(y.shape[:2]) < 2:
        return None
    if y.shape[-1] == 3:
        pixels = y / preprocessing.norm + preprocessing.mean
        pixels = pixels[..., ::-1] if preprocessing.order == "bgr" else pixels
    else:
        low, high = min(y.min(), 0), max(y.max(), 1)
        pixels = (y[..., 0] - low) / (high - low) * 255
    return Image.fromarray(np.rint(pixels.clip(0, 255)).astype(np.uint8))
