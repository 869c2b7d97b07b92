"""How far apart two versions of a blob are, and whether that is too far."""

import math

import numpy as np

from jaxnn.core import Graph, Node
from jaxnn.inspection.verification.reference import Blobs
from jaxnn.ops.ncnn.detection import Detector
from jaxnn.ops.ncnn.regions import Proposal
from jaxnn.ops.tflite.detection import TFLite_Detection_PostProcess

HUGE = 1e38
"""ncnn marks an empty maximum with the lowest float, which is no measure of the other elements."""
_RARE = 1e-3
"""The share of an int8 blob of ncnn in which a tie may be rounded the other way."""
_SAME_SCORE = 1e-6


def peak(x: np.ndarray) -> float:
    """The largest magnitude, without infinities and what stands for them."""
    sizes = np.abs(x.astype(np.float64))
    return float(sizes.max(initial=0, where=sizes < HUGE))


def _gaps(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    a, b = ours.astype(np.float64), theirs.astype(np.float64)
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, gaps)


def relative_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The largest difference, as a fraction of the largest magnitude.

    >>> relative_error(np.array([1, 4, np.nan]), np.array([2, 4, np.nan]))
    0.25
    """
    if ours.shape != theirs.shape:
        return math.inf if ours.size or theirs.size else 0.0
    return float(_gaps(ours, theirs).max(initial=0)) / (peak(theirs) or peak(ours) or 1)


def problem(
    graph: Graph, name: str, ours: np.ndarray, theirs: np.ndarray, tolerance: float, exact: bool
) -> str | None:
    """What is wrong with a blob, if anything. With `exact`, quantised values must be equal."""
    if not (error := relative_error(ours, theirs)):
        return None
    if ours.shape != theirs.shape:
        return f"its shape is {ours.shape}, against {theirs.shape}"
    gaps, tensor = _gaps(ours, theirs), graph.tensor(name)
    count = np.count_nonzero(gaps)
    if name in graph.int8_blobs and gaps.max() <= 1 and count <= math.ceil(_RARE * gaps.size):
        return None
    worst = tuple(map(int, np.unravel_index(gaps.argmax(), gaps.shape)))
    example = f"{float(ours[worst]):.7g} against {float(theirs[worst]):.7g} at {worst}"
    if ours.dtype.kind in "biu" or (exact and tensor.quantized):
        return f"{count:,} of {gaps.size:,} integers differ, most of all {example}"
    if error <= tolerance:
        return None
    return example if math.isinf(error) else f"off by {error:.1e} of its largest value, {example}"


def comparable(node: Node, name: str, ours: Blobs, theirs: Blobs) -> tuple[np.ndarray, np.ndarray]:
    """Both versions of a blob, without what a detection layer leaves open or unused."""
    a, b, op = ours[name], theirs[name], node.op
    if a.dtype.kind == "c":
        return np.stack([a.real, a.imag], -1), np.stack([b.real, b.imag], -1)
    if isinstance(op, Detector):
        return _detections(a, b)
    if isinstance(op, Proposal) and b.size == len(b) * a[0].size and not a[len(b) :].any():
        return a[: len(b)], b.reshape(a[: len(b)].shape)
    if isinstance(op, TFLite_Detection_PostProcess) and a.shape == b.shape and a.ndim > 1:
        # LiteRT leaves the rows past the count as the memory was.
        per_box = 1 if op.use_regular_nms else op.max_classes_per_detection
        used = int(ours[node.outputs[-1]][0]) * per_box
        return a[:, :used], b[:, :used]
    return a, b


def _detections(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # With nothing found, ncnn gives an empty blob or, from YoloDetectionOutput, its input.
    theirs = theirs if theirs.shape[1:] == (6,) else np.zeros((0, 6), np.float32)
    ours, theirs = (rows[rows[:, 0] != -1] for rows in (ours, theirs))
    if len(ours) != len(theirs):
        return ours, theirs
    for index, row in enumerate(theirs):  # ncnn's sort is not stable, so equal scores may swap.
        tied = index + np.flatnonzero(_gaps(ours[index:, 1], ours[index, 1]) <= _SAME_SCORE)
        nearest = tied[_gaps(ours[tied], row).max(1).argmin()]
        ours[[index, nearest]] = ours[[nearest, index]]
    if (ours[:, 0] == theirs[:, 0]).all():
        ours[:, 0] = theirs[:, 0] = 0  # A label of 80 is no measure of scores and corners.
    return ours, theirs
