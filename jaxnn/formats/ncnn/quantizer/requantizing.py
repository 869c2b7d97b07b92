"""Convolutions that hand int8 to the next, so that one rounding has a scale in each layer."""

from dataclasses import replace

import numpy as np

from jaxnn.core import Builder, Graph, Model, NetWeights, Node, map_nodes, rewrite
from jaxnn.layers.integer.rounding import straight_through
from jaxnn.ops.ncnn.basic import Split
from jaxnn.ops.ncnn.convolution import Convolution, ConvolutionDepthWise
from jaxnn.ops.ncnn.int8 import REQUANTIZING

_REQUANTIZERS = Convolution, ConvolutionDepthWise


def _readers(graph: Graph, blob: str) -> list[Node] | None:
    """The int8 convolutions that take a blob, through any Splits, if nothing else does."""
    pending, found = [blob], []
    while pending:
        if (name := pending.pop()) in graph.outputs:
            return None
        for node in graph.consumers[name]:
            if isinstance(node.op, Split):
                pending += node.outputs
            elif isinstance(node.op, _REQUANTIZERS) and node.op.int8_mode:
                found.append(node)
            else:
                return None
    return found


def fused(graph: Graph, weights: NetWeights) -> Model:
    """A convolution gives int8 where all its readers would round by one scale, as in ncnn2int8."""

    def giving_int8(builder: Builder, node: Node) -> Node:
        if isinstance(op := node.op, _REQUANTIZERS) and 0 < op.int8_mode < REQUANTIZING:
            readers = _readers(graph, node.outputs[0]) or ()
            scales = [weights[reader.name]["input_scale"] for reader in readers]
            if len(np.unique(scales)) == 1:
                builder.weights[node.name] = {**weights[node.name], "output_scale": scales[0]}
                return replace(node, op=op.with_int8_mode(op.int8_mode + REQUANTIZING))
        return node

    return rewrite(graph, weights, giving_int8)


def unfused(graph: Graph, weights: NetWeights) -> Graph:
    """The inverse of `fused`."""

    def giving_floats(node: Node) -> Node:
        if isinstance(op := node.op, _REQUANTIZERS) and op.int8_mode > REQUANTIZING:
            readers, own = _readers(graph, node.outputs[0]), weights[node.name]["output_scale"]
            if readers and all(
                np.array_equal(weights[n.name]["input_scale"], own) for n in readers
            ):
                return replace(node, op=op.with_int8_mode(op.int8_mode - REQUANTIZING))
        return node

    return map_nodes(graph, giving_floats)


def tied(graph: Graph, weights: NetWeights) -> NetWeights:
    """The same weights. The scales of one rounding share a gradient, and so stay equal."""
    arrays = {name: dict(own) for name, own in weights.items()}
    for node in graph.nodes:
        if isinstance(node.op, _REQUANTIZERS) and node.op.int8_mode > REQUANTIZING:
            readers = _readers(graph, node.outputs[0]) or ()
            places = [(node.name, "output_scale"), *((n.name, "input_scale") for n in readers)]
            scales = straight_through(
                lambda *each: each,
                lambda *each: (sum(each) / len(each),) * len(each),
                *(weights[layer][name] for layer, name in places),
            )
            for (layer, name), scale in zip(places, scales):
                arrays[layer][name] = scale
    return arrays
