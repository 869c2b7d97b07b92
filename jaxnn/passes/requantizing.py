"""Convolutions that hand int8 to the next, so that one rounding has a scale in each layer."""

from dataclasses import replace

import numpy as np

from jaxnn.graph import Graph, Model, Node
from jaxnn.layers.quantization import straight_through
from jaxnn.op import NetWeights
from jaxnn.ops.ncnn.convolution import Convolution, ConvolutionDepthWise
from jaxnn.ops.ncnn.int8 import REQUANTIZING
from jaxnn.ops.ncnn.plumbing import Split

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
            elif isinstance(node.op, _REQUANTIZERS) and node.op.term:
                found.append(node)
            else:
                return None
    return found


def fused(graph: Graph, weights: NetWeights) -> Model:
    """A convolution gives int8 where all its readers would round by one scale, as in ncnn2int8."""
    arrays, nodes = dict(weights), []
    for node in graph.nodes:
        if isinstance(op := node.op, _REQUANTIZERS) and 0 < op.term < REQUANTIZING:
            readers = _readers(graph, node.outputs[0]) or ()
            scales = [weights[reader.name]["input_scale"] for reader in readers]
            if len(np.unique(scales)) == 1:
                arrays[node.name] = {**weights[node.name], "output_scale": scales[0]}
                node = replace(node, op=op.with_term(op.term + REQUANTIZING))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes)), arrays


def unfused(graph: Graph, weights: NetWeights) -> Model:
    """The inverse of `fused`."""
    nodes = []
    for node in graph.nodes:
        if isinstance(op := node.op, _REQUANTIZERS) and op.term > REQUANTIZING:
            readers, own = _readers(graph, node.outputs[0]), weights[node.name]["output_scale"]
            if readers and all(
                np.array_equal(weights[n.name]["input_scale"], own) for n in readers
            ):
                node = replace(node, op=op.with_term(op.term - REQUANTIZING))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes)), weights


def tied(graph: Graph, weights: NetWeights) -> NetWeights:
    """The same weights. The scales of one rounding share a gradient, and so stay equal."""
    arrays = {name: dict(own) for name, own in weights.items()}
    for node in graph.nodes:
        if isinstance(node.op, _REQUANTIZERS) and node.op.term > REQUANTIZING:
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
