"""Text detectors that mark the core of each line: DB (arXiv:1911.08947), as in PaddleOCR."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import scipy

from jaxnn.core import Graph
from jaxnn.tasks.card import written
from jaxnn.tasks.preprocessing import IMAGENET
from jaxnn.tasks.readings.reading import (
    Candidates,
    Evidence,
    Outputs,
    Reading,
    Size,
    are_probabilities,
    as_image,
    corners,
    rotations,
)

_MARKED, _THRESHOLD, _GROWTH, _LEAST_SIDE = 0.3, 0.6, 1.5, 3
"""PaddleOCR's settings."""
_FONT, _LEADING = 24, 48


def readings(evidence: Evidence) -> Iterator[Reading]:
    """For a model that gives a map. Only its answer to some text tells it from a segmenter."""
    if (is_shown := _marks_text(evidence)) or ("task", "db") in evidence.graph.metadata:
        yield Reading(
            "detect",
            "it marks lines of text",
            "db",
            partial(_decode, evidence.graph),
            classes=1,
            suppression=None,
            threshold=_THRESHOLD,
            # PaddleOCR feeds BGR, but leaves the means in the order of RGB.
            takes=IMAGENET._replace(order="bgr") if is_shown else None,
        )


def _marks_text(evidence: Evidence) -> bool:
    graph, (height, width) = evidence.graph, evidence.size
    blank, rows = (
        as_image(graph, evidence.outputs[0]),
        np.arange(_LEADING, height - _FONT, _LEADING),
    )
    fits = blank.shape[:2] == evidence.size and blank.shape[2] <= 3 and are_probabilities(blank)
    if not (evidence.run and fits and len(rows) and np.median(blank[..., 0]) < _MARKED):
        return False
    picture = written(
        evidence.size, "THE QUICK BROWN FOX 2057 " * 20, [(0, int(y)) for y in rows], _FONT
    )
    marked = as_image(graph, evidence.run(picture)[0])[:, width // 4 : -width // 4, 0] > _MARKED
    # A model that marks only the ink fills no row so well.
    fullest = max(marked[rows + down].mean() for down in range(-_FONT // 4, _FONT // 4))
    return bool(fullest > 0.7 and marked[rows - _LEADING // 2].mean() < 0.1)


def _decode(graph: Graph, outputs: Outputs, size: Size) -> Candidates:
    y = as_image(graph, outputs[0])[..., 0]
    regions, _ = scipy.ndimage.label(y > _MARKED, np.ones((3, 3)))
    rows = []
    for number, window in enumerate(scipy.ndimage.find_objects(regions), 1):
        if min(y[window].shape) <= _LEAST_SIDE:
            continue
        points = np.argwhere(regions[window] == number) + [part.start for part in window]
        center, sides, angle = smallest_rectangle(points[:, ::-1])
        if sides.min() >= _LEAST_SIDE:
            score = y[*points.T].mean()  # The mean of the rectangle would lose curved lines.
            # It is trained on boxes that are shrunk by a share of their area over their outline.
            grown = sides + _GROWTH * sides.prod() / sides.sum()
            rows.append([*corners(center + 0.5, grown) * size[0] / len(y), score, angle])
    table = np.array(rows, np.float32).reshape(-1, 6)
    return Candidates(table[:, :4], table[:, 4:5], angles=table[:, 5])


def smallest_rectangle(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Its centre, its width and height, and its angle within 45° of level."""
    # The points may be in one line.
    hull = points[scipy.spatial.ConvexHull(points, qhull_options="QJ").vertices]
    across, down = (np.roll(hull, 1, 0) - hull).T
    angles = (np.arctan2(down, across) + np.pi / 4) % (np.pi / 2) - np.pi / 4
    turned = hull @ (turns := rotations(angles))  # One of its sides lies along an edge of the hull.
    low, high = turned.min(1), turned.max(1)
    best = (high - low).prod(1).argmin()
    return turns[best] @ (low + high)[best] / 2, (high - low)[best], angles[best]
