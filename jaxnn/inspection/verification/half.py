"""What storing blobs and weights in half precision does, as ncnn does on a phone."""

import jax
import numpy as np

from jaxnn.core import Graph, NetWeights
from jaxnn.inspection.verification.differences import comparable, peak, relative_error
from jaxnn.inspection.verification.layerwise import layer_by_layer
from jaxnn.inspection.verification.reference import Blobs
from jaxnn.inspection.verification.report import Rounding, described


def _rounded(x: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.asarray(x).astype(np.float16).astype(x.dtype)


def roundings(graph: Graph, weights: NetWeights, feeds: Blobs, ours: Blobs) -> tuple[Rounding, ...]:
    """For each float blob and weight, in the order of the layers.

    A blob's loss is what its own layer makes of rounded inputs and weights, summing in float32.
    """
    integers = graph.int8_blobs | {name for name, t in graph.tensors.items() if t.quantized}
    whole = [node for node in graph.nodes if getattr(node.op, "is_float32", False)]
    exact = integers | {name for node in whole for name in node.inputs}
    exact |= {name for node in whole for name in node.outputs if name in graph.outputs}
    floats = {n: x for n, x in (feeds | ours).items() if x.dtype.kind == "f" and n not in exact}
    if not floats:
        return ()
    halves = {name: _rounded(x) for name, x in floats.items()}
    # The weights of a quantised net stand for integers, which are not rounded again.
    spared = {n.name for n in graph.nodes if n in whole or exact.issuperset(n.outputs)}
    stored = {} if graph.is_quantized else {k: w for k, w in weights.items() if k not in spared}
    rounded_weights = {**weights, **jax.tree.map(_rounded, stored)}
    results = layer_by_layer(
        graph,
        rounded_weights,
        {name: halves.get(name, x) for name, x in feeds.items()},
        ours,
        {name: halves.get(name, x) for name, x in ours.items()},
    )
    results = {name: _rounded(x) if name in floats else x for name, x in results.items()}

    found = [
        Rounding(f"input {name!r}", peak(floats[name]), relative_error(halves[name], floats[name]))
        for name in feeds
        if name in floats
    ]
    for node in graph.nodes:
        for name, array in stored.get(node.name, {}).items():
            w = np.asarray(array)
            loss = relative_error(rounded_weights[node.name][name], w)
            found.append(Rounding(f"the {name} of {node}", peak(w), loss))
        for name in node.outputs:
            if name in floats and name in ours:
                loss = relative_error(*comparable(graph, node, name, results, ours))
                subject = described(name, node.name, node.op.kind)
                found.append(Rounding(subject, peak(ours[name]), loss))
    return tuple(found)
