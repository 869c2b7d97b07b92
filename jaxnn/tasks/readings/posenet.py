"""PoseNet: a heatmap and offsets for each keypoint and, for several people, offsets along limbs.

The decoding is PersonLab's (arXiv:1803.08225), as Coral and TensorFlow.js do it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy

from jaxnn.net import Net
from jaxnn.tasks.preprocessing import SIGNED
from jaxnn.tasks.readings.landmarks import around
from jaxnn.tasks.readings.reading import (
    STRIDES,
    Candidates,
    Evidence,
    Outputs,
    Reading,
    Size,
    are_probabilities,
    grid,
)

DECODERS = ("posenet",)
_POINTS = 17
_LIMBS = (
    *((0, 1), (1, 3), (0, 2), (2, 4)),
    *((0, 5), (5, 7), (7, 9), (5, 11), (11, 13), (13, 15)),
    *((0, 6), (6, 8), (8, 10), (6, 12), (12, 14), (14, 16)),
)
"""From the nose outwards, in the order of their offsets, with COCO's numbers for keypoints."""
_DEPTHS = [17, 34], [17, 34, 64], [17, 32, 32, 34]
_LEAST_SCORE, _REFINEMENTS, _CORALS_STRIDE = 0.2, 5, 16
_SAME_PLACE = 20
"""In pixels. A keypoint that is so near to a better person's is that person's."""


def without_decoder(net: Net) -> Net:
    """Coral's files end in an operator that only its own library has, which does what this does."""
    last = net.graph.nodes[-1]
    return net.cut(last.inputs[:3]) if last.op.kind == "PosenetDecoderOp" else net


def readings(evidence: Evidence) -> Iterator[Reading]:
    outputs, size = evidence.outputs, evidence.size
    if any(y.ndim != 3 for y in outputs):
        return
    for axes in (0, 1, 2), (1, 2, 0):
        decode = _Decoder(axes)
        maps = decode.maps(outputs)
        # Some have a cell on the far edge too.
        shapes, sizes = {y.shape[:2] for y in maps}, (size, tuple(n + 1 for n in size))
        strides = [n for n in STRIDES[0] for each in sizes if shapes == {grid(each, n)}]
        if not strides or [y.shape[-1] for y in maps] not in _DEPTHS:
            continue
        # Exports order the two sets of limbs either way. Outwards is mostly down the picture.
        swapped = len(maps) == 4 and bool(maps[1][..., :16].mean() < maps[2][..., :16].mean())
        decode = _Decoder(axes, strides[0], swapped, not are_probabilities(maps[0]))
        why = f"it has heatmaps and offsets for {'several people' if maps[2:] else 'one person'}"
        found = Reading("pose", why, "posenet", decode, 1, None, letterbox=False, takes=SIGNED)
        yield replace(found, threshold=_LEAST_SCORE, label="person")


@dataclass(frozen=True)
class _Decoder:
    axes: tuple[int, ...]
    stride: int = 0
    swapped: bool = False
    has_logits: bool = True

    def maps(self, outputs: Outputs) -> list[np.ndarray]:
        """With their channels last, the shallowest first."""
        return sorted((y.transpose(self.axes) for y in outputs), key=np.size)

    def __call__(self, outputs: Outputs, _: Size) -> Candidates:
        heat, *maps = self.maps(outputs)
        logits = heat if self.has_logits else scipy.special.logit(heat.clip(1e-6, 1 - 1e-6))
        cells = np.moveaxis(np.indices(heat.shape[:2]), 0, -1)[:, :, None]
        targets = cells * self.stride + _steps(maps.pop(-1 if len(maps) == 3 else 0))
        if maps:
            limbs = np.split(np.dstack(maps[::-1] if self.swapped else maps), 2, -1)
            points, scores = _distinct(*self._from_peaks(logits, targets, *map(_steps, limbs)))
        else:
            peaks = np.unravel_index(logits.reshape(-1, _POINTS).argmax(0), logits.shape[:2])
            places, chances = (
                targets[*peaks, range(_POINTS)],
                scipy.special.expit(logits.max((0, 1))),
            )
            points, scores = np.column_stack([places, chances])[None], chances.mean(keepdims=True)
        points = points[..., [1, 0, 2]]
        return Candidates(around(points), scores[:, None], points)

    def _from_peaks(
        self, logits: np.ndarray, targets: np.ndarray, outwards: np.ndarray, inwards: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The y, x and score of a person's keypoints for each peak, and which of them that is."""
        is_peak = logits == scipy.ndimage.maximum_filter(logits, (3, 3, 1))
        peaks = np.argwhere(is_peak & (logits >= scipy.special.logit(_LEAST_SCORE)))
        peaks = peaks[np.argsort(-logits[*peaks.T], kind="stable")]
        roots, places = peaks[:, 2], np.full((len(peaks), _POINTS, 2), np.nan)
        places[range(len(peaks)), roots] = targets[*peaks.T]
        to_nose = [(b, a, inwards[:, :, n]) for n, (a, b) in enumerate(_LIMBS)][::-1]
        from_nose = [(a, b, outwards[:, :, n]) for n, (a, b) in enumerate(_LIMBS)]
        edge = np.subtract(logits.shape[:2], 1) * self.stride
        for start, end, steps in to_nose + from_nose:
            due = ~np.isnan(places[:, start, 0]) & np.isnan(places[:, end, 0])
            found = places[due, start] + self._at(steps, places[due, start])
            for _ in range(_REFINEMENTS):
                found = self._at(targets[:, :, end], found)
            places[due, end] = found.clip(0, edge)
        chances = np.hstack([self._at(logits[..., [n]], places[:, n]) for n in range(_POINTS)])
        return np.dstack([places, scipy.special.expit(chances)]), roots

    def _at(self, y: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Coral interpolates. Coarser cells would blend people, and so the nearest is taken."""
        options: Any = {"order": int(self.stride <= _CORALS_STRIDE), "mode": "nearest"}
        planes, cells = np.moveaxis(y, -1, 0), places.T / self.stride
        return np.column_stack([scipy.ndimage.map_coordinates(x, cells, **options) for x in planes])


def _steps(y: np.ndarray) -> np.ndarray:
    """`(h, w, n, 2)`, of a map that has every y before every x."""
    return np.stack(np.split(y, 2, -1), -1)


def _distinct(people: np.ndarray, roots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those whose peak is no earlier one's, with the scores of what no better one has too."""
    places, chances = people[..., :2], people[..., 2]

    def are_free(person: int, others: list[int]) -> np.ndarray:
        return (np.linalg.norm(places[others] - places[person], axis=-1) > _SAME_PLACE).all(0)

    kept: list[int] = []
    for person in np.flatnonzero(chances.mean(1) >= _LEAST_SCORE).tolist():
        if are_free(person, kept)[roots[person]]:
            kept.append(person)
    kept.sort(key=lambda person: -chances[person].mean())
    scores = [np.mean(chances[x] * are_free(x, kept[:n])) for n, x in enumerate(kept)]
    return people[kept], np.array(scores)
