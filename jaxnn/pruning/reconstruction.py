"""What is left of a layer's input stands in for what is removed (He et al., arXiv:1707.06168)."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn.core import Feeds, Graph, NetWeights
from jaxnn.core.execution import execute
from jaxnn.errors import require
from jaxnn.layers.linear import matmul
from jaxnn.passes.channels.flow import Summed

_WIDEST, _MOST_ROWS = 1280, 1024
"""Beyond so many channels, only their means are used. So many rows of each sample are enough."""
_RIDGE = 0.01


class Moments(NamedTuple):
    """Of a layer's input channels: their means, the means of their products, and the rows seen."""

    mean: np.ndarray
    products: np.ndarray | None
    rows: int


def measure(
    graph: Graph, weights: NetWeights, summed: Mapping[str, Summed], samples: Sequence[Feeds]
) -> dict[str, Moments]:
    blobs = {node.name: node.inputs[0] for node in graph.nodes if node.name in summed}

    @jax.jit
    def sums(weights: NetWeights, feeds: Feeds) -> dict[str, Any]:
        found = {}
        for layer, x in zip(blobs, execute(graph, weights, feeds, list(blobs.values()))):
            width = len(summed[layer].ids)
            rows = jnp.moveaxis(x, summed[layer].axis, -1).reshape(-1, width)
            if len(rows) > _MOST_ROWS:
                rows = rows[np.random.default_rng(0).permutation(len(rows))[:_MOST_ROWS]]
            products = matmul(rows.T, rows) if width <= _WIDEST else None
            found[layer] = rows.sum(0), products, len(rows)
        return found

    totals = jax.tree.map(np.float64, sums(weights, samples[0]))
    for feeds in samples[1:]:
        totals = jax.tree.map(lambda a, b: a + np.asarray(b), totals, sums(weights, feeds))
    is_finite = all(np.isfinite(x).all() for x in jax.tree.leaves(totals))
    require(is_finite, "is not finite on the samples: check their preprocessing")
    return {
        layer: Moments(total / n, None if products is None else products / n, int(n))
        for layer, (total, products, n) in totals.items()
    }


def compensated(
    weights: Mapping[str, Any], summed: Summed, moments: Moments, stays: np.ndarray
) -> dict[str, Any]:
    """A layer's weights in their old shapes, with zeros for the channels that do not stay."""
    own = {name: np.array(x) for name, x in weights.items()}
    groups = len(stays) // own["weight"].shape[-2]
    kernels = np.split(own["weight"], groups, -1)
    biases = np.split(own["bias"], groups) if summed.takes_shift else [None] * groups
    mean = moments.mean * summed.takes_shift
    for kernel, bias, ids in zip(kernels, biases, np.arange(len(stays)).reshape(groups, -1)):
        here = stays[ids]
        factors = _regression(moments, mean, ids[here], ids[~here])
        removed = kernel[..., ~here, :]
        kernel[..., here, :] += np.float32(factors) @ removed
        kernel[..., ~here, :] = 0
        if bias is not None:
            shift = mean[ids[~here]] - mean[ids[here]] @ factors
            bias += (shift @ removed).reshape(-1, len(bias)).sum(0)
    return own


def _regression(moments: Moments, mean: np.ndarray, kept: Any, gone: Any) -> np.ndarray:
    """`(kept, gone)`: least squares, held back the more, the fewer rows there were."""
    if moments.products is None:
        return np.zeros((len(kept), len(gone)))
    covariance = moments.products - np.outer(mean, mean)
    among = covariance[np.ix_(kept, kept)]
    floor = 1e-6 * np.diag(moments.products)[kept] + 1e-4 * np.diag(among).mean() + 1e-30
    ridge = (_RIDGE + len(kept) / moments.rows) * abs(np.diag(among)) + floor
    return np.linalg.solve(among + np.diag(ridge), covariance[np.ix_(kept, gone)])
