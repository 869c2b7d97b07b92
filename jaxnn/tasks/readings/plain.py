"""Models with one output that needs no decoder: classes, a class for each pixel, or an image."""

from collections.abc import Iterator

import numpy as np

from jaxnn.tasks.readings.reading import (
    Evidence,
    Reading,
    Size,
    are_probabilities,
    as_image,
    is_softmax,
)

_COARSEST = 8
"""The largest stride at which a map is taken for a segmentation."""
_NEARLY_ZERO = 0.02


def readings(evidence: Evidence) -> Iterator[Reading]:
    y, *others = evidence.outputs
    if others:
        return
    if y.size == max(y.shape, default=0):
        yield Reading("classify", f"it gives one vector of {y.size}", classes=y.size)
    elif y.ndim == 2 and y.dtype.kind in "iu" and y.shape == evidence.size:
        yield Reading("semantic", "it gives a class for each pixel")
    elif y.ndim == 3:
        yield from _of_map(as_image(evidence.graph, y), evidence.size)


def _of_map(y: np.ndarray, size: Size) -> Iterator[Reading]:
    *sides, channels = y.shape
    if min(sides) < 2 or any(_COARSEST * side < whole for side, whole in zip(sides, size)):
        return
    is_larger = sides[0] > size[0]
    is_mask = are_probabilities(y) if channels == 1 else is_softmax(y)
    is_picture = channels in (1, 3) and (is_larger or not is_mask)
    if channels in (1, 3):
        # A blank input is grey, and an upscaler that adds nothing to it gives a residual.
        is_residual = is_larger and abs(y).max() < _NEARLY_ZERO
        why = f"it gives {'what to add to the enlarged photo' if is_residual else 'an image'}"
        yield Reading("image", why, is_residual=is_residual, likely=is_picture)
    classes = max(channels, 2)
    why = f"it scores {classes} classes at each pixel"
    yield Reading("semantic", why, classes=classes, likely=not is_picture)
