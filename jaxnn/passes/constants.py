"""Finds the layers whose stored kernel is part of the architecture, and was never trained."""

from dataclasses import replace

import numpy as np

from jaxnn.graph import Graph, Node
from jaxnn.op import NetWeights

_FEWEST_BINS = 4


def mark_constants(graph: Graph, weights: NetWeights) -> Graph:
    """YOLO's DFL convolution takes a distribution's mean, with the kernel 0, 1, 2 and so on."""

    def is_expectation(node: Node) -> bool:
        if node.op.features != 1 or (kernel := weights[node.name]["weight"]).size < _FEWEST_BINS:
            return False
        return bool(np.allclose(np.ravel(kernel), np.arange(kernel.size), atol=0.1))

    nodes = (replace(node, constant=True) if is_expectation(node) else node for node in graph.nodes)
    return replace(graph, nodes=tuple(nodes))
