"""From one format to the other."""

from jaxnn.convert.to_ncnn import to_ncnn
from jaxnn.core import Dialect, Graph, Model, NetWeights
from jaxnn.errors import require
from jaxnn.formats.ncnn import NCNN


def converted(graph: Graph, weights: NetWeights, target: Dialect) -> Model:
    if graph.dialect == target:
        return graph, weights
    require(target == NCNN, "an ncnn net cannot be saved for TFLite")
    return to_ncnn(graph, weights)
