"""The parts from which families make their assignments and losses.

A table has a row for each object of a photo and a column for each anchor.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn.layers.boxes import iou
from jaxnn.tasks.finetuning.yolo_losses import Truth, best_rows

_TINY = 1e-30
_BELOW_ONE = 1 - 1e-7


def overlaps(truth: Truth, boxes: Array | np.ndarray) -> Array:
    table = iou(truth.boxes.T[:, :, None], lax.stop_gradient(jnp.asarray(boxes)).T[:, None])
    return table * (truth.classes >= 0)[:, None]


def offsets(truth: Truth, points: np.ndarray) -> Array:
    """`(2, objects, anchors)`: how far each point is from each object's centre, along x and y."""
    return abs((truth.boxes[:, :2] + truth.boxes[:, 2:]).T[..., None] / 2 - points.T[:, None])


def inside(truth: Truth, points: np.ndarray, strides: np.ndarray) -> Array:
    """An object smaller than a cell may hold no point, and would never be learnt, so it grows."""
    sizes = jnp.maximum(truth.boxes[:, 2:] - truth.boxes[:, :2], strides.min() + 1).T[..., None]
    return (offsets(truth, points) < sizes / 2).all(0) & (truth.classes >= 0)[:, None]


def largest(table: Array, count: int) -> Array:
    """Those of each row, in falling order. To slice them would make XLA sort the whole rows."""
    return lax.top_k(table, min(count, table.shape[1]))[0]


def settled(chosen: Array, merits: Array) -> tuple[Array, Array]:
    """For each anchor, the best of the objects that chose it, and whether there is one."""
    return best_rows(jnp.where(chosen, merits, -jnp.inf)), chosen.any(0)


def cheapest(costs: Array, shared: Array, allowed: Array, most: int) -> tuple[Array, Array]:
    """Each object takes as many anchors as its best overlaps add up to (OTA, arXiv:2103.14259)."""
    counts = largest(shared * allowed, most).sum(1, keepdims=True).astype(int).clip(1)
    merits = jnp.where(allowed, -lax.stop_gradient(costs), -jnp.inf)
    least = jnp.take_along_axis(largest(merits, most), counts - 1, 1)
    return settled(allowed & (merits >= least), merits)


def log(x: Array) -> Array:
    return jnp.log(x + _TINY)


def cross_entropy(chances: Array, targets: Array | float) -> Array:
    return -(targets * log(chances) + (1 - targets) * jnp.log1p(-chances * _BELOW_ONE))
