"""Non-maximum suppression, in arrays of a fixed size."""

from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxnn.errors import Error
from jaxnn.layers import cpu
from jaxnn.layers.arithmetic import wide
from jaxnn.layers.boxes import iou
from jaxnn.layers.linear import matmul
from jaxnn.layers.varying import varying_like

_FEW = 1024


class _State(NamedTuple):
    remaining: Array  # The scores, with -inf for what is kept or suppressed.
    best: Array  # For each class, the highest of those.
    row: Array  # The best class's scores. Read within a step, they would make XLA copy all.
    limits: Array  # For each class, the overlap that it allows.
    overlaps: Array | None  # Where limits fall, each candidate's largest with a kept box.
    kept: Array
    used: Array


def select(
    boxes: Array,
    scores: Array,
    *,
    max_outputs: int,
    iou_threshold: ArrayLike,
    score_threshold: ArrayLike = -jnp.inf,
    top_k: int = -1,
    most_per_class: int = -1,
    eta: float = 1.0,
    normalized: bool = True,
    undefined: float = 0.0,
) -> tuple[Array, Array]:
    """The loop behind every hard NMS: each class on its own, and the best of all classes first.

    A step keeps one box and compares it with the candidates of its class. So there are about as
    many steps as results, and memory is linear in the candidates.

    Args:
        boxes: `(classes, n, 4)`, or `(1, n, 4)` for boxes that the classes share.
        scores: `(classes, n)`. Ties go to the lower class, and then to the lower index.
        score_threshold: What a score must exceed: one number, or one for each class.
        top_k: Only so many of the best of each class take part, unless it is -1.
        most_per_class: Only so many of each class are kept, unless it is -1.
        eta: After each kept box, multiplies the class's threshold while that exceeds 0.5.
        undefined: The overlap of two boxes without area that touch.

    Returns:
        Indices into the flattened scores, by falling score and then -1, and how many there are.
    """
    classes, n = scores.shape
    if not (classes and n and max_outputs and top_k):
        return jnp.full(max_outputs, -1, jnp.int32), jnp.int32(0)

    def run(corners: Array, scores: Array, limit: Array, floor: Array) -> tuple[Array, Array]:
        n = scores.shape[1]
        # XLA finds the least of floats several times as fast as that of integers.
        places = jnp.arange(n, dtype=jnp.float32 if n < 2**24 else jnp.int32)

        def step(state: _State) -> _State:
            c, row = state.best.argmax(), state.row
            score, limit = state.best[c], state.limits[c]
            i = jnp.where(row == score, places, n).min().astype(jnp.int32)
            keep: Any = True
            if 0 < top_k < n:  # Once a candidate ranks below top_k, so does the rest of its class.
                keep = jnp.where(places < i, scores[c] >= score, scores[c] > score).sum() < top_k

            more = keep
            if 0 <= most_per_class < max_outputs:
                more &= (state.kept // n == c).sum() + 1 < most_per_class

            # Not own[:, i]: jax 0.10 compiles that slice of a slice wrongly for a CPU.
            group = jnp.minimum(c, len(corners) - 1)
            own, box = corners[group], corners.mT.reshape(-1, 4)[group * n + i]
            overlap = iou(box, own, normalized=normalized, undefined=undefined)
            if state.overlaps is not None:  # A lower limit applies to the earlier boxes too.
                overlap = jnp.maximum(overlap, state.overlaps[c])
                limit = jnp.where(limit > 0.5, limit * eta, limit)
                state = state._replace(overlaps=state.overlaps.at[c].set(overlap))
            row = jnp.where((overlap > limit) | (places == i), -jnp.inf, row)
            remaining = state.remaining.at[c].set(row)
            best = state.best.at[c].set(jnp.where(more, row.max(), -jnp.inf))
            return state._replace(
                remaining=remaining,
                row=remaining[best.argmax()],
                limits=state.limits.at[c].set(limit),
                best=best,
                kept=state.kept.at[state.used].set(jnp.where(keep, c.astype(i.dtype) * n + i, -1)),
                used=state.used + keep,
            )

        def unfinished(state: _State) -> Array:
            return (state.used < max_outputs) & (state.best.max() > -jnp.inf)

        remaining = jnp.where(scores > floor[:, None], scores, -jnp.inf)
        start = _State(
            remaining,
            best=(best := remaining.max(1)),
            row=remaining[best.argmax()],
            limits=jnp.full(classes, limit),
            overlaps=jnp.zeros(scores.shape, jnp.float32) if eta < 1 else None,
            kept=jnp.full(max_outputs, -1, jnp.int32),
            used=jnp.int32(0),
        )
        return lax.while_loop(unfinished, step, varying_like(start, corners))[-2:]

    limit = jnp.asarray(iou_threshold, jnp.float32)
    floor = jnp.full(classes, score_threshold, scores.dtype)
    arrays = lax.stop_gradient((boxes.astype(jnp.float32).mT, scores, limit, floor))
    is_large = cpu.in_use() and n > 4 * _FEW
    return cpu.one_at_a_time(partial(_among_few, run) if is_large else run)(*arrays)


def _among_few(run: Any, corners: Array, scores: Array, limit: Array, floor: Array) -> Any:
    """Where few boxes pass the threshold, runs the loop on those alone."""
    n, passing = scores.shape[1], cpu.column_any(scores > floor[:, None])
    ends = passing.cumsum(dtype=jnp.int32)

    def narrowed() -> tuple[Array, Array]:
        chosen = jnp.searchsorted(ends, jnp.arange(1, _FEW + 1, dtype=jnp.int32))
        few = scores.at[:, chosen].get(mode="fill", fill_value=-jnp.inf)
        kept, used = run(corners.at[..., chosen].get(mode="clip"), few, limit, floor)
        return jnp.where(kept < 0, -1, kept // _FEW * n + chosen[kept % _FEW]), used

    return lax.cond(ends[-1] <= _FEW, narrowed, lambda: run(corners, scores, limit, floor))


def gather(values: Array, indices: Array, fill: ArrayLike = 0) -> Array:
    """The rows that `select` chose, and `fill` where it has -1."""
    if not len(values):
        return jnp.full(indices.shape + values.shape[1:], fill, values.dtype)
    used = jnp.expand_dims(indices >= 0, range(indices.ndim, indices.ndim + values.ndim - 1))
    return jnp.where(used, values[indices], fill)


def labelled_rows(labels: Array, scores: Array, boxes: Array, used: Array) -> Array:
    """Rows of label, score, x1, y1, x2, y2. An unused one is -1 and zeros."""
    rows = jnp.concatenate(
        [labels[..., None], scores[..., None], boxes], axis=-1, dtype=boxes.dtype
    )
    return jnp.where(used[..., None], rows, -jnp.eye(1, 6, dtype=rows.dtype)[0])


def _checked(boxes: ArrayLike, scores: ArrayLike, max_outputs: int) -> tuple[Array, Array]:
    boxes, scores = wide(jnp.asarray(boxes)), wide(jnp.asarray(scores))
    if scores.ndim != 1 or (boxes.shape != (len(scores), 4) and (boxes.size or scores.size)):
        raise Error(f"needs boxes (n, 4) and scores (n,), but got {boxes.shape} and {scores.shape}")
    if max_outputs < 0:
        raise Error(f"max_outputs cannot be {max_outputs}")
    return boxes.reshape(len(scores), 4), scores


@partial(jax.jit, static_argnames=("max_outputs", "eta", "normalized"))
def nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    *,
    iou_threshold: ArrayLike,
    max_outputs: int,
    score_threshold: ArrayLike = -jnp.inf,
    eta: float = 1.0,
    normalized: bool = True,
) -> tuple[Array, Array]:
    """Keeps each box that overlaps no better kept box by more than `iou_threshold`.

    Args:
        boxes: `(n, 4)`, as x1, y1, x2, y2.
        scores: `(n,)`. Only those above `score_threshold` take part, and never a NaN.
        eta: After each kept box, multiplies the threshold while that exceeds 0.5.
        normalized: False adds 1 to widths and heights, for coordinates that count pixels.

    Returns:
        `max_outputs` indices, by falling score and then -1, and how many are used. Ties go to
        the lower index.

    >>> boxes = jnp.array([[0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30]])
    >>> nms(boxes, jnp.array([0.8, 0.9, 0.3]), iou_threshold=0.5, max_outputs=3)[0].tolist()
    [1, 2, -1]
    """
    boxes, scores = _checked(boxes, scores, max_outputs)
    return select(
        boxes[None],
        scores[None],
        max_outputs=max_outputs,
        iou_threshold=iou_threshold,
        score_threshold=score_threshold,
        eta=eta,
        normalized=normalized,
        undefined=jnp.inf,
    )


@partial(jax.jit, static_argnames=("max_outputs", "method", "normalized"))
def soft_nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    *,
    max_outputs: int,
    method: Literal["gaussian", "linear"] = "gaussian",
    sigma: ArrayLike = 0.5,
    iou_threshold: ArrayLike = 0.3,
    score_threshold: ArrayLike = 0.001,
    normalized: bool = True,
) -> tuple[Array, Array, Array]:
    """Lowers the scores of overlapping boxes instead (Bodla and others, arXiv:1704.04503).

    Each kept box multiplies the others' scores by `exp(-iou**2 / sigma)` or, if linear, by
    `1 - iou` where that overlap exceeds `iou_threshold`. Gradients reach the scores, `(n,)`,
    and the boxes, `(n, 4)`.

    Returns:
        Indices as from `nms`, their lowered scores (0 where unused), and how many are used.

    >>> boxes, scores = jnp.array([[0, 0, 4, 4], [0, 0, 4, 8]]), jnp.array([1.0, 0.5])
    >>> soft_nms(boxes, scores, max_outputs=2, method="linear")[1].tolist()
    [1.0, 0.25]
    """
    boxes, scores = _checked(boxes, scores, max_outputs)
    if method not in ("gaussian", "linear"):
        raise Error(f"method must be 'gaussian' or 'linear', not {method!r}")
    if not len(scores):
        return jnp.full(max_outputs, -1), jnp.zeros(max_outputs), jnp.int32(0)

    def step(
        state: tuple[Array, Array], _: None
    ) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        scores, waiting = state
        waiting &= scores > score_threshold
        i = jnp.where(waiting, scores, -jnp.inf).argmax()
        overlap = iou(boxes[i], boxes.T, normalized=normalized)
        if method == "gaussian":
            decay = jnp.exp(-jnp.square(overlap) / sigma)
        else:
            decay = jnp.where(overlap > iou_threshold, 1 - overlap, 1)
        result = jnp.where(waiting[i], i, -1), jnp.where(waiting[i], scores[i], 0)
        return ((scores * decay).astype(scores.dtype), waiting.at[i].set(False)), result

    valid = scores > score_threshold
    start = varying_like((jnp.where(valid, scores, 0), valid), boxes)
    _, (indices, lowered) = lax.scan(step, start, length=max_outputs)
    return indices, lowered, (indices >= 0).sum()


@partial(jax.jit, static_argnames="max_outputs")
def weighted_nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    *,
    iou_threshold: ArrayLike,
    max_outputs: int,
    score_threshold: ArrayLike = 0.0,
) -> tuple[Array, Array]:
    """MediaPipe's NMS: each kept box is the mean, by score, of itself and those that it suppresses.

    Returns:
        Indices as from `nms`, and their mean boxes, from boxes `(n, 4)` and scores `(n,)`.

    >>> boxes, scores = jnp.array([[0, 0, 4, 4], [0, 0, 4, 6]]), jnp.array([0.5, 0.5])
    >>> weighted_nms(boxes, scores, iou_threshold=0.3, max_outputs=1)[1].tolist()
    [[0.0, 0.0, 4.0, 5.0]]
    """
    boxes, scores = _checked(boxes, scores, max_outputs)
    limits: Any = {"iou_threshold": iou_threshold, "score_threshold": score_threshold}
    kept, _ = select(boxes[None], scores[None], max_outputs=max_outputs, **limits)
    near = iou(gather(boxes, kept).T[..., None], boxes.T[:, None]) > iou_threshold
    near = (near | (kept[:, None] == jnp.arange(len(scores)))) & (kept >= 0)[:, None]
    weights = jnp.where(near & (near.cumsum(0) == 1) & (scores > score_threshold), scores, 0)
    return kept, matmul(weights, boxes) / jnp.maximum(weights.sum(1, keepdims=True), 1e-30)
