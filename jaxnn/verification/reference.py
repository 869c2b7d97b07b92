"""What a net is compared with."""

from dataclasses import dataclass, field

import numpy as np

from jaxnn.graph import Graph

Blobs = dict[str, np.ndarray]


@dataclass
class Reference:
    name: str
    blobs: Blobs
    """Under the net's names, in its layouts where they fit, and as real values."""
    notes: list[str] = field(default_factory=list)
    failure: str | None = None
    exact: bool = False
    """Whether it defines the results of quantised layers, so that no tolerance applies to them."""


def computed(graph: Graph) -> list[str]:
    """Every blob but the inputs, in the order in which the layers run."""
    inputs = set(graph.inputs)
    return [name for node in graph.nodes for name in node.outputs if name not in inputs]


def real_values(graph: Graph, name: str, x: np.ndarray) -> np.ndarray:
    """What a quantised tensor's integers stand for. Any other array stays as it is."""
    tensor = graph.tensors.get(name)
    if tensor and tensor.quantized and x.dtype == tensor.dtype:
        return tensor.real(x.astype(np.int32) - tensor.zero_point)
    return x
