"""The ranges of a QDQ graph's blobs: wider ones after a new head, and each layer's own."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxnn.core import Builder, Feeds, Graph, Model, NetWeights, Node, Tensor, map_nodes, rewrite
from jaxnn.core.execution import execute
from jaxnn.errors import Error, located
from jaxnn.formats.onnx.quantizer.floats import dequantize, encoding, with_identities
from jaxnn.ops.onnx.operands import Stored
from jaxnn.passes.dataflow import features
from jaxnn.quantization.histograms import check_finite
from jaxnn.quantization.planning import covering
from jaxnn.quantization.sensitivity import Rounding


def calibrate_head(
    new: Model, old: NetWeights, heads: Collection[str], samples: Iterable[Feeds]
) -> Model:
    """Widens the ranges between the heads and the next layer with a kernel, to what they hold."""
    (graph, weights), reached, rounded = new, set[str](), list[Node]()
    for node in graph.nodes:
        if node.name in heads or (reached.intersection(node.inputs) and not features(graph, node)):
            reached.update(node.outputs)
            rounded += [node] * (node.op.kind == "QuantizeLinear")
    plain, arrays, _ = with_identities(graph, weights)
    blobs = [node.outputs[0] for node in rounded]

    @jax.jit
    def ends(weights: NetWeights, feeds: Any) -> list[Any]:
        return [(y.min(), y.max()) for y in execute(plain, weights, feeds, blobs)]

    seen, wider = np.array([ends(arrays, feeds) for feeds in samples]), {}
    for index, node in enumerate(rounded):
        with located("the new head"):
            check_finite(abs(seen[:, index]).max())
            least, most = map((t := encoding(node.op)).real, t.limits())
        low, high = min(seen[:, index].min(), least), max(seen[:, index].max(), most)
        if t.bits == 8 and (low, high) != (least, most):
            found = covering(float(low), float(high))
            zero = np.array(found.zero_points[0] + 128 * (t.dtype == "uint8"), t.dtype)
            wider[node.outputs[0]] = Stored.of(found.scale), Stored.of(zero)

    def reencoded(node: Node) -> Node:
        op: Any = node.op
        found = next(filter(None, map(wider.get, (*node.outputs, *node.inputs))), None)
        if found and op.kind.endswith("uantizeLinear"):
            return replace(node, op=replace(op, operands=(op.operands[0], *found)))
        wider.update(dict.fromkeys(node.outputs, found) if found else {})  # It only moves them.
        return node

    return map_nodes(graph, reencoded), weights


def separate(graph: Graph, weights: NetWeights) -> tuple[Model, Model]:
    (floats, arrays), known = dequantize(graph, weights), dict[str, Tensor]()
    for node in graph.nodes:
        with suppress(Error):
            if node.op.kind.endswith("uantizeLinear") and node.inputs:
                known[node.outputs[0]] = encoding(node.op)
    originals, quantizer = {node.name: node for node in graph.nodes}, graph.dialect.quantizer

    def twin(builder: Builder, node: Node) -> Node:
        old = originals.get(node.name)
        if not old or old.op.kind != node.op.kind or len(node.outputs) > 1:
            return node
        if graph.form(old).moves or not quantizer.rounds(old.op):
            return node
        after = (known.get(each.outputs[0]) for each in graph.consumers[old.outputs[0]])
        inputs = tuple(map(known.get, old.inputs))
        op: Any = old.op
        own = arrays.get(node.name, {})
        builder.weights[node.name] = {key: op.rounded(key, np.asarray(x)) for key, x in own.items()}
        return replace(node, op=Rounding(inputs=inputs, result=next(after, None)))

    return rewrite(floats, arrays, twin), (floats, arrays)
