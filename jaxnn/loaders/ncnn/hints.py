"""The shapes that ncnn's optimiser records in a `.param`."""

from jaxnn.core import Graph, Shape
from jaxnn.ops.ncnn.declaration import SHAPE_HINTS, Layer


def shapes(graph: Graph) -> dict[str, Shape]:
    """By blob. A layer has all of its outputs here, or none."""
    found: dict[str, Shape] = {}
    for node in graph.nodes:
        hint = dict(node.op.params).get(SHAPE_HINTS) if isinstance(node.op, Layer) else None
        if isinstance(hint, tuple) and node.outputs and (step := len(hint) // len(node.outputs)):
            own = [_shape(hint[i * step :][:step]) for i in range(len(node.outputs))]
            found |= zip(node.outputs, own) if all(own) else ()
    return found


def _shape(hint: tuple[float, ...]) -> Shape:
    """From the number of axes, then w, h, in newer files d, and c. Empty if it is no shape."""
    match hint:
        case (int(rank), int(w), int(h), int(d), int(c)):
            pass
        case (int(rank), int(w), int(h), int(c)):
            d = 0
        case _:
            return ()
    shape = {1: (w,), 2: (h, w), 3: (c, h, w), 4: (c, d, h, w)}.get(rank, ())
    return shape if min(shape, default=0) > 0 else ()
