"""What ncnn leaves open in the results of its detection layers."""

import numpy as np

from jaxnn.core import Arrays, Node
from jaxnn.inspection.gaps import absolute_gaps
from jaxnn.ops.ncnn.detection import Detector
from jaxnn.ops.ncnn.regions import Proposal

_SAME_SCORE = 1e-6


def comparable(
    node: Node, ours: np.ndarray, theirs: np.ndarray, blobs: Arrays
) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(node.op, Detector):
        return _detections(ours, theirs)
    if isinstance(node.op, Proposal):
        used, spare = ours[: len(theirs)], ours[len(theirs) :]
        if theirs.size == len(theirs) * ours[0].size and not spare.any():
            return used, theirs.reshape(used.shape)
    return ours, theirs


def _detections(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # With nothing found, ncnn gives an empty blob or, from YoloDetectionOutput, its input.
    theirs = theirs if theirs.shape[1:] == (6,) else np.zeros((0, 6), np.float32)
    ours, theirs = (rows[rows[:, 0] != -1] for rows in (ours, theirs))
    if len(ours) != len(theirs):
        return ours, theirs
    for index, row in enumerate(theirs):  # ncnn's sort is not stable, so equal scores may swap.
        tied = index + np.flatnonzero(absolute_gaps(ours[index:, 1], ours[index, 1]) <= _SAME_SCORE)
        nearest = tied[absolute_gaps(ours[tied], row).max(1).argmin()]
        ours[[index, nearest]] = ours[[nearest, index]]
    if (ours[:, 0] == theirs[:, 0]).all():
        ours[:, 0] = theirs[:, 0] = 0  # A label of 80 is no measure of scores and corners.
    return ours, theirs
