"""Running graphs in which values decide shapes, though XLA compiles for static ones.

A few integers among the inputs, such as a size or a sample rate, become constants of the program.
Where other values decide, as in NonZero, the layers before are compiled and the rest run eagerly.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxnn.core.graph import Graph
from jaxnn.layers.shapes import Shape

_FEW = 16


@jax.tree_util.register_static
@dataclass(frozen=True)
class Known:
    """A feed whose values are part of `jit`'s cache key."""

    data: bytes
    dtype: np.dtype
    shape: Shape


def is_few(x: Any) -> bool:
    """Whether an input that decides a shape can be a constant of the program."""
    return isinstance(x, np.ndarray) and x.dtype.kind in "biu" and x.size <= _FEW


def constants(graph: Graph, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """The feeds that are to be constants, each as a `Known`."""
    return {
        name: Known(x.tobytes(), x.dtype, x.shape)
        for name, x in feeds.items()
        if is_few(x) and name in graph.deciding
    }


def marked(graph: Graph, feeds: Mapping[str, Any]) -> dict[str, Any]:
    return {**feeds, **constants(graph, feeds)}


def unmarked(feeds: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: np.frombuffer(x.data, x.dtype).reshape(x.shape) if isinstance(x, Known) else x
        for name, x in feeds.items()
    }


def _varying(feeds: Mapping[str, Any]) -> set[str]:
    return {name for name, x in feeds.items() if not isinstance(x, Known)}


def jit(graph: Graph, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit` of a function that executes the graph on the feeds that are its last argument."""
    compiled = jax.jit(function, **options)

    def staged(*arguments: Any) -> Any:
        feeds = marked(graph, arguments[-1])
        is_static = graph.deciding.isdisjoint(_varying(feeds))
        return (compiled if is_static else function)(*arguments[:-1], feeds)

    return staged if graph.deciding else compiled


def early_blobs(graph: Graph, feeds: Mapping[str, Any], names: Sequence[str]) -> tuple[str, ...]:
    """Those to compute in a compiled program, if some layers after them must run eagerly."""
    early = _varying(marked(graph, feeds))
    if early.isdisjoint(graph.deciding):
        return ()
    late, needed = set[str](), list(names)
    for node in graph.between(feeds, names)[0]:
        if late.intersection(node.inputs) or early.intersection(graph.dialect.deciding(node)):
            late.update(node.outputs)
        elif early.intersection(node.inputs[: graph.form(node).reads]):
            early.update(node.outputs)
            continue
        needed += node.inputs
    return tuple(name for name in dict.fromkeys(needed) if name in early and name not in feeds)
