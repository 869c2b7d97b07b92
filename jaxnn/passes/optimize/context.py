"""What a rule of `optimize` may know. A rule may leave its node's producers unused."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxnn.core import Builder, Node, Shape
from jaxnn.core.execution import apply
from jaxnn.errors import Error

_SMALL = 4096


@dataclass(frozen=True)
class Context:
    """The graph as it is rewritten, so a node's producers are already in their new form."""

    builder: Builder
    shapes: Mapping[str, Shape]
    """Only those that the file fixes."""
    ranks: Mapping[str, int]
    producers: Mapping[str, Node]
    """Only those that may change."""

    def weights(self, node: Node) -> dict[str, np.ndarray]:
        return {name: np.asarray(x) for name, x in self.builder.weights.get(node.name, {}).items()}

    def source(self, blob: str, kind: Any) -> Any:
        """The node that gives a blob, if its op is of some type."""
        node = self.producers.get(blob)
        return node if node and isinstance(node.op, kind) else None

    def evaluated(self, node: Node, inputs: list[np.ndarray]) -> np.ndarray | None:
        """A node's one result on constants, unless storing it would make the file grow."""
        weights: Any = self.weights(node)
        try:
            (y, *others) = apply(node.op, weights, [jnp.asarray(x) for x in inputs])
        except Error:
            return None
        room = max(sum(x.size for x in (*inputs, *weights.values())), _SMALL)
        return np.asarray(y) if not others and hasattr(y, "size") and y.size <= room else None
