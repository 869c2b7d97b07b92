"""Kernels of four bits, rounded so that later weights make up for the errors of earlier ones.

That is GPTQ (Frantar et al., arXiv:2210.17323). It needs the products of each pair of a layer's
inputs. A column of a kernel's gradient is a sum of those inputs, each weighed by its effect on the
net's outputs. So gradients in random directions give the products for any kind of convolution or
dense layer, and also tell which layers matter.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxnn.core import Feeds, Graph, NetWeights, Weights, forms
from jaxnn.core.stepping import Stepper
from jaxnn.errors import require
from jaxnn.passes.logits import up_to_logits
from jaxnn.quantization import effects
from jaxnn.quantization.calibration import Reservoir
from jaxnn.quantization.histograms import check_finite

_LEAST, _MOST = -8, 7
_SHARES = 0.93 ** np.arange(24)
"""Of a channel's largest magnitude: the ranges that are tried."""
_IN_INT8 = 0.1
"""The share of the weights that stay in int8, where four bits would cost most."""
_FEWEST_DRAWS, _MOST_DRAWS, _ELEMENTS = 48, 256, 2**28
"""There are as many backward passes as have so many elements in their blobs."""
_ROWS = 16
"""So many columns of gradients for each input are enough."""
_DAMPING, _DOUBT = 1e-4, 0.3


class Rounder:
    """`layers` says of each candidate whether it has a scale for each channel, or one for all."""

    def __init__(self, graph: Graph, weights: NetWeights, layers: Mapping[str, bool]) -> None:
        self._weights, self._layers = weights, layers
        self._stepper, self._kept = Stepper(up_to_logits(graph), weights), Reservoir()
        self._draws = 0

    def watching(self, samples: Iterable[Feeds]) -> Iterator[Feeds]:
        """The same samples, of which it keeps some."""
        for index, feeds in enumerate(samples):
            for start in self._stepper.starts([feeds], index):
                if not self._draws:
                    blobs = self._stepper.forward(start, keep=True)
                    size = sum(x.data.size for x in blobs.values())
                    self._draws = int(np.clip(_ELEMENTS // size, _FEWEST_DRAWS, _MOST_DRAWS))
                self._kept.add(start, self._draws)
            yield feeds

    def result(self) -> tuple[NetWeights, dict[str, np.ndarray]]:
        """All weights, and the scales of the kernels that are now whole multiples of those."""
        stepper, rng = self._stepper, np.random.default_rng(0)
        kernels = {
            node.name: _Kernel(form, self._weights[node.name], self._draws)
            for node in stepper.nodes
            if node.name in self._layers
            and not node.constant
            and isinstance(form := stepper.graph.form(node), forms.Linear)
        }
        require(kernels, "has no convolution or dense layer left to give four bits")
        samples = self._kept.samples
        spreads = effects.spreads(stepper, samples[:32])
        for start in samples:
            outputs = effects.real_outputs(stepper, blobs := stepper.forward(start, keep=True))
            for y in outputs.values():
                check_finite(abs(y).max())
            for _ in range(round(self._draws / len(samples))):
                ends = effects.direction(outputs, spreads, rng)
                for name, gradients in stepper.backward(blobs, ends, kernels):
                    kernels[name].add(gradients, rng)
        found = {name: kernel.rounded(self._layers[name]) for name, kernel in kernels.items()}
        sizes = {name: math.prod(kernel.form.kernel) for name, kernel in kernels.items()}
        room = _IN_INT8 * sum(sizes.values())
        for name in sorted(found, key=lambda name: -found[name][2] / sizes[name]):
            if sizes[name] <= room:
                room -= sizes[name]
                del found[name]
        weights = {name: own for name, (own, _, _) in found.items()}
        return {**self._weights, **weights}, {name: x[1] for name, x in found.items()}


class _Kernel:
    """Its matrices are `(groups, inputs, outputs)`. A bias is a last input, and is not rounded."""

    def __init__(self, form: forms.Linear, weights: Weights, draws: int) -> None:
        self.form, self._weights = form, weights
        self._has_bias = form.has_bias and form.plain
        groups, inputs, outputs = self._matrices(weights).shape
        self._products = np.zeros((groups, inputs, inputs), np.float32)
        self._energies, self._rows = np.zeros((groups, outputs)), 0
        self._columns = min(-(-_ROWS * inputs // draws), outputs)

    def _matrices(self, weights: Weights) -> np.ndarray:
        rows = np.asarray(weights["weight"]).reshape(-1, self.form.kernel[-1])
        rows = np.vstack([rows, np.asarray(weights["bias"])]) if self._has_bias else rows
        return rows.reshape(len(rows), self.form.groups or 1, -1).swapaxes(0, 1)

    def add(self, gradients: Weights, rng: np.random.Generator) -> None:
        g = np.nan_to_num(self._matrices(gradients), posinf=0, neginf=0)
        self._energies += np.einsum("gio,gio->go", g, g)
        g = np.ascontiguousarray(g[..., rng.permutation(g.shape[-1])[: self._columns]])
        self._products += g @ g.swapaxes(1, 2)
        self._rows += self._columns

    def rounded(self, by_channel: bool) -> tuple[dict[str, Any], np.ndarray, float]:
        """The layer's weights, its scales, and what their errors do to the outputs."""
        w, products = self._matrices(self._weights), self._products.astype(float)
        count = w.shape[1] - self._has_bias
        products /= np.einsum("gii->g", products)[:, None, None] + 1e-300
        diagonal = np.einsum("gii->gi", products)  # It is a view.
        # The fewer rows there were for each input, the less their correlations are trusted.
        diagonal *= 1 + _DOUBT * count / self._rows
        diagonal[:, :count] += _DAMPING * diagonal[:, :count].mean(1, keepdims=True)
        diagonal += 1e-12
        scales = _scales(w[:, :count], diagonal[:, :count], self._energies, by_channel)
        order = np.r_[np.argsort(-diagonal[:, :count].sum(0)), count : w.shape[1]]
        new, ordered = np.empty_like(w), products[:, order[:, None], order]
        new[:, order], costs = _compensated(w[:, order], ordered, scales, count)
        rows = new.swapaxes(0, 1).reshape(w.shape[1], -1)
        own = {"weight": rows[:count].reshape(self.form.kernel)}
        own |= {"bias": rows[-1]} if self._has_bias else {}
        scales = scales.ravel()[: None if by_channel else 1]
        return {**self._weights, **own}, scales, float((costs * self._energies).sum())


def _scales(
    w: np.ndarray, importance: np.ndarray, energies: np.ndarray, by_channel: bool
) -> np.ndarray:
    """`(groups, outputs)`: those with which rounding to the nearest would cost least."""
    reach = np.maximum(w.max(1) / _MOST, w.min(1) / _LEAST)
    # A channel of zeros gets the range of the widest, which leaves it room to be trained.
    reach = np.where(by_channel & (reach > 1e-12), reach, max(reach.max(), 1e-4))
    options = np.multiply.outer(_SHARES, reach).astype(np.float32)
    costs = np.array(
        [np.einsum("gi,gio->go", importance, (w - _nearest(w, x[:, None])) ** 2) for x in options]
    )
    if not by_channel:
        return options[(costs * energies).sum((1, 2)).argmin()]
    return np.take_along_axis(options, costs.argmin(0)[None], 0)[0]


def _nearest(w: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return np.rint(w / scales).clip(_LEAST, _MOST) * scales


def _compensated(
    w: np.ndarray, products: np.ndarray, scales: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Rounds the first `count` rows. Also gives `error @ products @ error` for each column."""
    # With `products = lower.T @ lower`, that is a sum of squares, and each row decides one of them.
    lower = np.linalg.cholesky(products[:, ::-1, ::-1])[:, ::-1, ::-1].swapaxes(1, 2)
    carried = np.ascontiguousarray(lower / np.einsum("gii->gi", lower)[..., None], np.float32)
    new, errors = np.empty_like(w), np.zeros(w.shape, np.float32)
    for row in range(w.shape[1]):
        wanted = w[:, row] + (carried[:, row, None, :row] @ errors[:, :row])[:, 0]
        new[:, row] = _nearest(wanted, scales) if row < count else wanted
        errors[:, row] = w[:, row] - new[:, row]
    return new, ((lower @ errors) ** 2).sum(1)
