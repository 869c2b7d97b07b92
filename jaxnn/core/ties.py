"""Weights that subgraphs share. A net has one variable for each, under its owner's key.

Everything else sees an array for each use, in the shape and the order of axes of that use.
"""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxnn.core.graph import Graph, Tie
from jaxnn.core.weights import NetWeights, WeightSpec

Key = tuple[str, str]


def owners(graph: Graph) -> dict[Key, Tie]:
    return {key: tie for tie in graph.ties for key in tie.borrowers}


def can_share(one: WeightSpec, other: WeightSpec) -> bool:
    return [n for n in one.stored_shape if n != 1] == [n for n in other.stored_shape if n != 1]


def rearranged(x: Any, of: WeightSpec, to: WeightSpec) -> Any:
    if (of.stored_shape, of.order) == (to.stored_shape, to.order):
        return x
    return x.transpose(np.argsort(of.order).tolist()).reshape(to.stored_shape).transpose(to.order)


def still_tied(graph: Graph, weights: NetWeights) -> Graph:
    """Unties the uses that a pass has removed, or has given other values."""
    if not graph.ties:
        return graph
    specs = {(node.name, w.name): w for node in graph.every_node for w in node.op.weights()}

    def checked(tie: Tie) -> Tie:
        present = [key for key in (tie.owner, *tie.borrowers) if key in specs]
        values = {
            key: rearranged(weights[key[0]][key[1]], specs[key], tie.spec)
            for key in present
            if can_share(specs[key], tie.spec)
        }
        first = values.get(present[0]) if present else None
        same = (key for key, x in values.items() if first is not None and _equal(x, first))
        return tie._replace(borrowers=tuple(key for key in same if key != tie.owner))

    return replace(graph, ties=tuple(tie for tie in map(checked, graph.ties) if tie.borrowers))


def _equal(x: Any, y: Any) -> bool:
    """What runs while JAX traces, such as a cut, changes no values."""
    return x is y or isinstance(x, jax.core.Tracer) or np.array_equal(x, y, equal_nan=True)
