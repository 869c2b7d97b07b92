"""How far a model gives the answers of another, which needs no labels."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxnn.errors import require
from jaxnn.tasks import metrics
from jaxnn.tasks.prediction import Predictor
from jaxnn.tasks.results import Prediction
from jaxnn.tasks.task import Figure, Report
from jaxnn.tasks.text import edit_distance

FIGURES = {"agreement": Figure("agreement", "{:.1%}")}
_SAME_OBJECT = 0.5
_SAME_POSE = 0.05
"""The mean distance of the keypoints, as a share of the box's diagonal."""


def measure(predictor: Predictor, reference: Predictor, paths: Sequence[Path]) -> Report:
    """Both have half of the family's usual threshold, so a box near that one is not lost."""
    threshold = 2 * (reference.threshold or 0)
    counts = [_shared(predictor(path), reference(path), threshold) for path in paths]
    require(
        any(whole for _, whole in counts),
        f"{reference.net.graph.source}: finds nothing in {len(paths)} files such as {paths[0]}, "
        "so no model can be compared with it there",
    )
    resampled = metrics.ratio(*zip(*counts))
    return {"agreement": resampled(np.arange(len(paths))), "resampled": resampled}


def _shared(ours: Prediction, theirs: Prediction, threshold: float) -> tuple[float, float]:
    """How many answers are the same, and how many there are."""
    if theirs.boxes is not None:
        found = [*_matched(ours, theirs, threshold), *_matched(theirs, ours, threshold)]
        return sum(found), len(found)
    if theirs.class_map is not None:  # Class 0 is the background, on which any two agree.
        counted = (ours.class_map > 0) | (theirs.class_map > 0)
        return (ours.class_map == theirs.class_map)[counted].sum(), counted.sum()
    if theirs.text is not None:
        length = max(len(ours.text), len(theirs.text))
        return length - edit_distance(ours.text, theirs.text), length
    if theirs.classes is not None:
        return float(ours.classes[0] == theirs.classes[0]), 1
    if theirs.embedding is not None:
        lengths = np.linalg.norm(ours.embedding) * np.linalg.norm(theirs.embedding)
        return float(np.nan_to_num(ours.embedding @ theirs.embedding / (lengths or 1))), 1
    arrays = ([each.image] if theirs.image is not None else each.outputs for each in (ours, theirs))
    return float(np.mean([_likeness(*pair) for pair in zip(*arrays, strict=True)])), 1


def _matched(one: Prediction, other: Prediction, threshold: float) -> Iterator[bool]:
    """For each sure detection, whether the other model has it, if only with a lower score."""
    crowds = np.zeros(len(other.boxes), bool)
    for row in np.flatnonzero(one.scores >= threshold):
        box = one.boxes[row]
        is_near = metrics.overlaps(box[None], other.boxes, crowds)[0] >= _SAME_OBJECT
        twins = is_near & (other.classes == one.classes[row]) & (other.scores >= threshold / 2)
        if one.keypoints is not None:
            gaps = np.linalg.norm(other.keypoints[..., :2] - one.keypoints[row, :, :2], axis=-1)
            twins &= gaps.mean(-1) <= _SAME_POSE * np.linalg.norm(box[2:] - box[:2])
        for n in np.flatnonzero(twins) if one.masks is not None else ():
            ours, theirs = one.masks[row], other.masks[n]
            twins[n] = (ours & theirs).sum() >= _SAME_OBJECT * (ours | theirs).sum()
        yield bool(twins.any())


def _likeness(y: np.ndarray, expected: np.ndarray) -> float:
    """1 less the root mean square error, as a fraction of the values' deviation.

    >>> _likeness(np.array([0.25, 4.25]), np.array([0, 4]))
    0.875
    """
    require(y.shape == expected.shape, f"gives the shape {y.shape} in place of {expected.shape}")
    y, expected = y.astype(float), expected.astype(float)
    if np.array_equal(y, expected, equal_nan=True):
        return 1.0
    spread = expected.std() or abs(expected).max() or 1
    return float(np.nan_to_num(1 - np.sqrt(np.mean((y - expected) ** 2)) / spread).clip(0))
