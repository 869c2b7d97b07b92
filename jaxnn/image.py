"""Photos and their preprocessing.

An image is `(h, w, channels)`, and a size is `(height, width)`. The functions of images work under
`jit`, `vmap` and, on floats, `grad`. NumPy bytes are processed by NumPy, without compiling.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn import layers
from jaxnn.data.photos import files_in as files_in
from jaxnn.data.photos import load as load
from jaxnn.errors import Error

Pixels = Array | np.ndarray
Library = Literal["ncnn", "opencv"]
Order = Literal["rgb", "bgr", "gray"]

_ONE = 2048
"""Both libraries interpolate bytes with 11 bits of fraction."""


def _library(image: Pixels) -> Any:
    if np.ndim(image) != 3 or not image.size:
        raise Error(f"needs an image (h, w, channels), but got shape {np.shape(image)}")
    return np if isinstance(image, np.ndarray) else jnp


def resize(
    image: Pixels, size: Sequence[int], *, like: Library = "ncnn", factor: float | None = None
) -> Pixels:
    """Bilinear resizing of `(h, w, channels)` to `(*size, channels)`, without anti-aliasing.

    Bytes give the bytes of ncnn's `from_pixels_resize`, or of `cv2.resize`, which now and then
    differ by 1. Floats are not rounded. `factor` is OpenCV's `fx`, where `size` is its rounding.

    >>> resize(np.zeros((30, 40, 3), np.uint8), (12, 16)).shape
    (12, 16, 3)
    """
    xp = _library(image)
    if len(size) != 2 or min(size) < 1 or like not in ("ncnn", "opencv"):
        raise Error(f"cannot resize to {size} like {like!r}")
    steps = [1 / (factor or new / old) for old, new in zip(image.shape, size)]
    if image.dtype != np.uint8:
        return layers.resize(jnp.asarray(image, float), size, steps=steps)
    if like == "ncnn" and not factor:
        steps = [old / new for old, new in zip(image.shape, size)]
    rows, row_weights = _taps(image.shape[0], size[0], steps[0], like, snap=like == "ncnn")
    cols, col_weights = _taps(image.shape[1], size[1], steps[1], like, snap=True)
    # NumPy is slow along an axis as short as the channels, so each row is flat.
    channels, total = image.shape[2], 2
    cols = (cols[..., None] * channels + np.arange(channels)).reshape(2, -1)
    col_weights = col_weights.repeat(channels, 1)
    for row, weight in zip(rows, row_weights):
        line = image[row].reshape(len(row), -1)
        across = sum(line.take(i, 1).astype(np.int32) * w for i, w in zip(cols, col_weights))
        total += (across >> 4) * weight[:, None] >> 16
    return xp.astype(total >> 2, np.uint8).reshape(*size, channels)


def _taps(old: int, new: int, step: float, like: Library, snap: bool) -> tuple[np.ndarray, ...]:
    """The two neighbours of each new element, and their fixed-point weights."""
    points = ((np.arange(new) + 0.5) * step - 0.5).astype(np.float32)
    points = points.clip(0, old - 1) if snap else points
    first = np.floor(points)
    weights = np.stack([1 - (points - first), points - first]) * _ONE
    weights = np.floor(weights + 0.5) if like == "ncnn" else np.rint(weights)
    return np.clip([first, first + 1], 0, old - 1).astype(np.int32), weights.astype(np.int32)


def center_crop(image: Pixels, size: Sequence[int]) -> Pixels:
    """The middle of an image `(h, w, channels)`, as `(*size, channels)`.

    >>> center_crop(np.arange(9).reshape(3, 3, 1), (1, 1)).tolist()
    [[[4]]]
    """
    _library(image)
    top, left = ((old - new) // 2 for old, new in zip(image.shape, size))
    if min(top, left) < 0 or min(size) < 1:
        raise Error(f"cannot crop {tuple(size)} from an image of shape {image.shape}")
    return image[top : top + size[0], left : left + size[1]]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Placement:
    """Where `letterbox` put a photo. All are `(height, width)`."""

    original: tuple[int, ...]
    resized: tuple[int, ...]
    corner: tuple[int, ...]

    def restore(self, boxes: Pixels) -> Pixels:
        """Boxes `(..., 4)` in the pixels of the letterbox to those of the photo, clipped to it."""
        original, resized, corner = (
            np.array(pair[::-1] * 2, np.float32)
            for pair in (self.original, self.resized, self.corner)
        )
        return ((boxes - corner) * (original / resized)).clip(0, original)


def letterbox(
    image: Pixels, size: Sequence[int], *, fill: float = 114, like: Library = "ncnn"
) -> tuple[Pixels, Placement]:
    """Fits an image `(h, w, channels)` into the middle of `size`, in proportion, as YOLO does.

    >>> fitted, placement = letterbox(np.zeros((20, 40, 3), np.uint8), (8, 8))
    >>> fitted.shape, placement.restore(np.array([0, 2, 8, 6])).tolist()
    ((8, 8, 3), [0.0, 0.0, 40.0, 20.0])
    """
    xp = _library(image)
    factor = min(new / old for old, new in zip(image.shape, size))
    resized = tuple(max(round(old * factor), 1) for old in image.shape[:2])
    margins = [layers.padding.halves(new - inner) for new, inner in zip(size, resized)]
    padded = xp.pad(resize(image, resized, like=like), [*margins, (0, 0)], constant_values=fill)
    return padded, Placement(image.shape[:2], resized, tuple(before for before, _ in margins))


def normalize(
    image: Pixels,
    mean: float | Sequence[float] = 0.0,
    norm: float | Sequence[float] = 1.0,
    *,
    order: Order = "rgb",
    channels_first: bool = True,
) -> Pixels:
    """An RGB image to a net's input, `(pixel - mean) * norm`, with both in the new channel order.

    >>> normalize(np.array([[[10, 20, 30]]], np.uint8), (1, 2, 3), 2, order="bgr").ravel().tolist()
    [58.0, 36.0, 14.0]
    """
    xp = _library(image)
    if order not in ("rgb", "bgr", "gray") or (order != "rgb" and image.shape[-1] != 3):
        raise Error(f"cannot put an image of shape {image.shape} in the order {order!r}")
    x = image.astype(np.result_type(image.dtype, np.float32))
    if order == "gray":  # By ncnn's weights, and for bytes its rounding.
        x = (x * np.array([77, 150, 29], np.float32) / 256).sum(-1, keepdims=True)
        x = xp.floor(x) if image.dtype == np.uint8 else x
    if not {np.size(mean), np.size(norm)} <= {1, x.shape[-1]}:
        raise Error(f"mean and norm need one number, or one for each of {x.shape[-1]} channels")
    x = x[..., ::-1] if order == "bgr" else x
    x = (x - xp.asarray(mean, x.dtype)) * xp.asarray(norm, x.dtype)
    return x.transpose(2, 0, 1) if channels_first else x
