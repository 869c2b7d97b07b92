"""How far apart two versions of a blob are, and whether that is too far."""

import math

import numpy as np

from jaxnn.core import Graph, Node
from jaxnn.inspection.gaps import absolute_gaps
from jaxnn.inspection.verification.reference import Blobs

HUGE = 1e38
"""ncnn marks an empty maximum with the lowest float, which is no measure of the other elements."""
_RARE = 1e-3
"""The share of an int8 blob of ncnn in which a tie may be rounded the other way."""


def peak(x: np.ndarray) -> float:
    """The largest magnitude, without infinities and what stands for them."""
    sizes = np.abs(x.astype(np.float64))
    return float(sizes.max(initial=0, where=sizes < HUGE))


def relative_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The largest difference, as a fraction of the largest magnitude.

    >>> relative_error(np.array([1, 4, np.nan]), np.array([2, 4, np.nan]))
    0.25
    """
    if ours.shape != theirs.shape:
        return math.inf if ours.size or theirs.size else 0.0
    return float(absolute_gaps(ours, theirs).max(initial=0)) / (peak(theirs) or peak(ours) or 1)


def problem(
    graph: Graph, name: str, ours: np.ndarray, theirs: np.ndarray, tolerance: float, exact: bool
) -> str | None:
    """What is wrong with a blob, if anything. With `exact`, quantised values must be equal."""
    if not (error := relative_error(ours, theirs)):
        return None
    if ours.shape != theirs.shape:
        return f"its shape is {ours.shape}, against {theirs.shape}"
    gaps, tensor = absolute_gaps(ours, theirs), graph.tensor(name)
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


def comparable(
    graph: Graph, node: Node, name: str, ours: Blobs, theirs: Blobs
) -> tuple[np.ndarray, np.ndarray]:
    """Both versions of a blob, without what a detection layer leaves open or unused."""
    a, b = ours[name], theirs[name]
    if a.dtype.kind == "c":
        return np.stack([a.real, a.imag], -1), np.stack([b.real, b.imag], -1)
    return graph.dialect.comparable(node, a, b, ours)
