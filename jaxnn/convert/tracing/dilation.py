"""Finds dilated convolutions in TensorFlow's form: plain ones, on a batch of interleaved grids."""

import numpy as np

from jaxnn.convert.tracing import algebra
from jaxnn.convert.tracing.expressions import FUNCTIONS, Expr, constant, evaluate, sole_sources
from jaxnn.convert.tracing.moves import positions

_MOVES = "view", "reshape"


def find_dilation(y: Expr) -> Expr | None:
    """`y` is the image that the grids are put back into."""
    if y.kind != "reshape" or not (grids := _other_form(y, is_batch=True)):
        return None
    blocks, chain, first = _blocks(y, grids), list[Expr](), grids
    while _keeps_grids_apart(first):
        chain.append(first)
        first = first.args[0]
    image = _other_form(first, is_batch=False)
    if not (chain and image and _blocks(image, first) == blocks):
        return None
    for step in reversed(chain):
        if step.kind == "convolution":
            dilation = tuple(n * block for n, block in zip(step["dilation"], blocks))
            padding = [(a * n, b * n) for (a, b), n in zip(step["padding"], blocks)]
            kernel = constant(step["kernel"], step["name"])
            image = algebra.convolution(image, kernel, (1, 1), dilation, padding)
        else:
            image = algebra.apply(step.kind, image, *step.args[1:], dtype=step.dtype)
    return image


def _keeps_grids_apart(y: Expr) -> bool:
    """A convolution without a stride, or a function with constants for each channel."""
    if y.kind == "convolution":
        return max(y["stride"]) == 1
    return y.kind in FUNCTIONS and all(x.is_constant and x.size == x.shape[3] for x in y.args[1:])


def _blocks(image: Expr, grids: Expr) -> tuple[int, int]:
    return image.shape[1] // grids.shape[1], image.shape[2] // grids.shape[2]


def _other_form(y: Expr, *, is_batch: bool) -> Expr | None:
    """The batch of grids that an image is made of, or the image that such a batch is made of."""
    if y.ndim != 4 or (y.shape[0] == 1) != is_batch:
        return None
    for x, _ in reversed(list(sole_sources(y, _MOVES, 12))):
        if x.ndim != 4 or x.shape[3] != y.shape[3] or (x.shape[0] > 1) != is_batch:
            continue
        image, grids = (y, x) if is_batch else (x, y)
        (count, height, width, _), (rows, columns) = grids.shape, _blocks(image, grids)
        if image.shape[1:3] != (height * rows, width * columns) or count != rows * columns:
            continue
        known = {x: positions(x)}
        cells = evaluate(image, known).reshape(height, rows, width, columns, -1)
        if np.array_equal(cells.transpose(1, 3, 0, 2, 4).ravel(), evaluate(grids, known).ravel()):
            return x
    return None
