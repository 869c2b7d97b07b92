"""Which channels to remove, given what each is worth and what each costs."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from jaxnn.core import Graph, Shape
from jaxnn.passes.channels import Dependencies
from jaxnn.passes.channels.flow import FIXED, Ids

Measure = Literal["flops", "weights", "memory"]
"""Of the last, what counts is the most that the blobs need at once."""

_PACK, _FEWEST = 16, 4
"""The runtimes pack up to 16 channels into a vector, or else 8 or 4. Other counts are slower."""
_FLOPS_FOR_AN_ELEMENT = 2000
"""What each element of a blob costs in the estimate of time, as FLOPs leave out memory traffic.

It is far above the true cost on purpose: the channels of large blobs then go first, and of all nets
with the wanted FLOPs, that gives the faster ones."""
_PEAKEDNESS = 8
"""A norm stands in for the peak of memory, which no single step lowers if two layers share it."""


class Budget:
    """A family is the groups that pass through the same blobs, and so cost the same."""

    def __init__(
        self,
        graph: Graph,
        found: Dependencies,
        flops: Mapping[str, int],
        shapes: Mapping[str, Shape],
    ) -> None:
        self._groups, self.layers = found.groups, [name for name in flops if flops[name]]
        self._flops = np.array([flops[name] for name in self.layers], float)
        counts = {x.name: sum(math.prod(w.shape) for w in x.op.weights()) for x in graph.nodes}
        self._weights = np.array([counts[name] for name in self.layers], float)
        blobs = list(found.blobs.items())
        uses = np.zeros((len(blobs) + 1, found.count), np.int32)
        for row, (_, x) in zip(uses, blobs):
            row[:] = np.bincount(found.groups[x.ids], minlength=found.count)
        uses[-1, FIXED] = 1
        kinds, self._family = np.unique(uses, axis=1, return_inverse=True)
        self._sizes = np.bincount(self._family)
        is_part = ((kinds * self._sizes != uses.sum(1)[:, None]) & (kinds > 0)).any(0)
        self._ladders = {
            pack: [
                [size] if is_fixed else _ladder(size, part, pack)
                for size, is_fixed, part in zip(self._sizes.tolist(), kinds[-1], is_part)
            ]
            for pack in (_PACK, _FEWEST)
        }
        # A layer's FLOPs are in proportion to what is left of its kernel's inputs and outputs.
        kernels = [
            found.flows[n].slices.get("weight", {}) if n in found.flows else {} for n in self.layers
        ]
        self._sides = [
            self._shares([k.get(axis, np.array([FIXED])) for k in kernels]) for axis in (-2, -1)
        ]
        elements = np.array([math.prod(shapes[name]) for name, _ in blobs])
        by_blob = elements[:, None] * self._shares([x.ids for _, x in blobs])
        self._elements, self._live = by_blob.sum(0), _live(graph, dict(zip(found.blobs, by_blob)))
        self._smallest = np.array([ladder[0] for ladder in self._ladders[_PACK]])

    def _shares(self, axes: Sequence[Ids]) -> np.ndarray:
        """For each axis, the part of it that one group of each family makes up."""
        families = (self._family[self._groups[ids]] for ids in axes)
        counts = [np.bincount(x, minlength=len(self._sizes)) / len(x) for x in families]
        return np.reshape(counts, (len(axes), len(self._sizes))) / self._sizes

    def _left(self, sizes: np.ndarray) -> np.ndarray:
        """The share of each layer's kernel."""
        return (sizes @ self._sides[0].T) * (sizes @ self._sides[1].T)

    def _amount(self, sizes: np.ndarray, measure: Measure) -> np.ndarray:
        if measure == "memory":
            return (sizes @ self._live.T).max(-1)
        return self._left(sizes) @ (self._flops if measure == "flops" else self._weights)

    def _cost(self, sizes: np.ndarray, measure: Measure) -> np.ndarray:
        """What a step is to save. For FLOPs, that is time."""
        if measure == "memory":
            return np.linalg.norm(sizes @ self._live.T, _PEAKEDNESS, -1)
        if measure == "weights":
            return self._amount(sizes, measure)
        paid = sizes + -sizes % _PACK / 2  # A vector that is not full costs nearly as much.
        return self._amount(paid, measure) + _FLOPS_FOR_AN_ELEMENT * paid @ self._elements

    def least(self) -> dict[str, float]:
        """Each layer's share of the original FLOPs, with every channel removed that can be."""
        return dict(zip(self.layers, self._flops * self._left(self._smallest) / self._flops.sum()))

    def choose(
        self, kept: np.ndarray, worth: np.ndarray, share: float, measure: Measure, *, packed: bool
    ) -> np.ndarray:
        """Removes more groups, always those that lose least for what they save.

        Unless time counts, the channels need not be `packed`, and so go in finer steps.
        """
        order = [g for g in np.argsort(-worth, kind="stable") if kept[g]]
        ranked = [[g for g in order if self._family[g] == f] for f in range(len(self._sizes))]
        sizes = np.array(list(map(len, ranked)))
        whole, least = (self._amount(each, measure) for each in (self._sizes, self._smallest))
        while self._amount(sizes, measure) > max(share * whole, least) + 1e-9 * whole:
            steps = [
                (family, max(lower))
                for family, ladder in enumerate(self._ladders[_PACK if packed else _FEWEST])
                if (lower := [n for n in ladder if n < sizes[family]])
            ]
            trials = np.tile(sizes, (len(steps), 1))
            trials[(range(len(steps)), [family for family, _ in steps])] = [n for _, n in steps]
            losses = np.array([worth[ranked[f][n : sizes[f]]].sum() for f, n in steps])
            savings = self._cost(sizes, measure) - self._cost(trials, measure)
            sizes = trials[np.argmin(np.where(savings > 0, losses / savings.clip(1e-9), np.inf))]
        result = np.zeros_like(kept)
        for groups, size in zip(ranked, sizes):
            result[groups[:size]] = True
        return result


def _live(graph: Graph, blobs: Mapping[str, np.ndarray]) -> np.ndarray:
    """For each layer, the sum over the blobs that are held while it runs."""
    changes = np.zeros((len(graph.nodes) + 1, *np.shape([*blobs.values()])[1:]))
    last = {name: n for n, node in enumerate(graph.nodes) for name in node.inputs}
    for first, node in enumerate(graph.nodes):
        for name in blobs.keys() & node.outputs:
            changes[first] += blobs[name]
            changes[last.get(name, -2) + 1] -= blobs[name]
    return changes.cumsum(0)


def _ladder(size: int, is_part: bool, pack: int = _PACK) -> list[int]:
    """The sizes that a family may have. A part of a blob leaves the blob's packing as it was.

    >>> _ladder(40, is_part=False), _ladder(22, is_part=True)
    ([8, 16, 32, 40], [6, 14, 22])
    """
    if is_part and size % _FEWEST:
        return sorted({size, *range(size, _FEWEST - 1, -_PACK // 2)})
    least = _PACK // 2 if size > _PACK // 2 else min(size, _FEWEST)
    return sorted({least, *(n for n in range(pack, size, pack) if n > least), size})
