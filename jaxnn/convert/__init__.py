"""From a JAX function to either format, and from one format to the other."""

from jaxnn.convert.retracing import to_tflite
from jaxnn.convert.to_ncnn import to_ncnn
from jaxnn.core import Dialect, Graph, Model, NetWeights
from jaxnn.core.signatures import alone
from jaxnn.errors import require as require
from jaxnn.formats.ncnn import NCNN


def converted(graph: Graph, weights: NetWeights, target: Dialect) -> Model:
    if graph.dialect == target:
        return graph, weights
    graph = alone(graph).with_metadata(**graph.dialect.conventions(graph) | dict(graph.metadata))
    return (to_ncnn if target == NCNN else to_tflite)(graph, weights)
