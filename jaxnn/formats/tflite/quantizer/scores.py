"""Scores from 0 to 1 that share a blob with larger numbers, as a detector's do with its boxes."""

from collections.abc import Mapping

import numpy as np

from jaxnn.core import Graph, NetWeights, Tensor
from jaxnn.formats.tflite.quantizer import specification as spec
from jaxnn.formats.tflite.quantizer.planning import real_inputs

_COARSEST_STEP = 1 / 16
_NEUTRAL = {"MUL": 1, "DIV": 1, "ADD": 0, "SUB": 0}
_SLICING = "SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "UNPACK"
_MOVING = spec.KEEPING | spec.JOINING | {"TOPK_V2", "GATHER_ND", "TILE"}


def mixed_blobs(graph: Graph, weights: NetWeights) -> set[str]:
    """Those after the last kernels that hold both scores and other numbers."""
    scores, mixed, either = set[str](), set[str](), set[str]()
    for node in graph.nodes:
        kind, inputs = node.op.kind, set(real_inputs(graph, node))
        stored = [np.asarray(x) for x in weights.get(node.name, {}).values()]
        is_of_scores = inputs and inputs <= scores and not stored
        if kind in ("LOGISTIC", "SOFTMAX") or (is_of_scores and kind in {*_MOVING, "MUL"}):
            scores.update(node.outputs)
        elif any(name in scores or name in mixed or name in either for name in inputs):
            spares_some = kind in _NEUTRAL and any((x == _NEUTRAL[kind]).any() for x in stored)
            if kind in spec.JOINING or spares_some:
                mixed.update(node.outputs)
            elif kind in _MOVING:
                is_whole = kind not in _SLICING and not inputs.isdisjoint(mixed)
                (mixed if is_whole else either).update(node.outputs)
    kernels = [name for node in graph.nodes if node.op.kind in spec.FILTERS for name in node.inputs]
    return mixed.difference(*(node.outputs for node in graph.between((), kernels)[0]))


def lost_in(mixed: set[str], encodings: Mapping[str, Tensor]) -> set[str]:
    return {name for name in mixed if name in encodings and encodings[name].scale > _COARSEST_STEP}
