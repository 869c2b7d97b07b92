"""Calling a graph whose file need not declare types or shapes, and has no axis for a batch."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from jaxnn.core import Arrays, Batch, Graph, Shape, Tensor
from jaxnn.core.execution import infer_shapes
from jaxnn.errors import Error, quoted
from jaxnn.ops.ncnn.linear import Embed
from jaxnn.ops.ncnn.quantization import Dequantize, Requantize

_TRANSPOSE = "looks channels-last, where ncnn has the channels first: use np.moveaxis(x, -1, 0)"
_VMAP = "looks batched: use jax.vmap(net) or net.compile(batched=True)"
_REPAIRS: dict[str, Callable[[Shape], Shape]] = {
    _TRANSPOSE: lambda shape: (shape[-1], *shape[:-1]),
    _VMAP: lambda shape: shape[1:],
    f"{_VMAP}; each sample also {_TRANSPOSE}": lambda shape: (shape[-1], *shape[1:-1]),
}


def integer_blobs(graph: Graph) -> set[str]:
    """Those whose bits are read as integers."""
    found: set[str] = set()
    for node in reversed(graph.nodes):
        passes_on = graph.form(node).moves and not found.isdisjoint(node.outputs)
        if passes_on or isinstance(node.op, Embed | Dequantize | Requantize):
            found.update(node.inputs)
    return found


def tensors(graph: Graph) -> dict[str, Tensor]:
    types = dict.fromkeys(integer_blobs(graph).intersection(graph.inputs), Tensor((), "int32"))
    return types | dict.fromkeys(graph.int8_inputs, Tensor((), "int8"))


def hint(graph: Graph, feeds: Any, names: Sequence[str]) -> str:
    # Only blobs that a user could mistake: first all of them, and then each on its own.
    suspects = [name for name, x in feeds.items() if not isinstance(x, Batch) and x.ndim > 1]
    for chosen in dict.fromkeys([tuple(suspects), *((name,) for name in suspects[:4])]):
        for advice, repair in _REPAIRS.items() if chosen else ():
            tried = {n: jax.ShapeDtypeStruct(repair(feeds[n].shape), np.float32) for n in chosen}
            with suppress(Error):
                infer_shapes(graph, {**feeds, **tried}, names)
                return f", input {quoted(chosen)} {advice}"
    return ""


def rearrange(graph: Graph, given: Arrays) -> Arrays:
    """Tries which arrangement the layers take."""
    samples = {name: x[0] if x.ndim > 1 and len(x) == 1 else x for name, x in given.items()}
    # A fourth axis is a batch far more often than it is the single channel of a volume.
    images = {name: samples[name] if x.ndim > 3 else x for name, x in given.items()}
    moved = {name: np.moveaxis(x, -1, 0) if x.ndim > 2 else x for name, x in samples.items()}
    for feeds in (images, given, samples, moved):
        with suppress(Error):
            infer_shapes(graph, feeds, graph.outputs)
            return feeds
    return given  # Running it gives the error.
