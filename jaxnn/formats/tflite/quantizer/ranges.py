"""Wider ranges for the blobs that a new head changes."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxnn.core import Feeds, Graph, Model, NetWeights, Node, Tensor, map_nodes
from jaxnn.core.execution import execute
from jaxnn.errors import Error, located
from jaxnn.formats.tflite.quantizer.specification import FIXED
from jaxnn.formats.tflite.quantizer.types import dequantize, propagate_types
from jaxnn.ops.tflite import pooling, resampling
from jaxnn.ops.tflite.declaration import Movement
from jaxnn.quantization.histograms import check_finite

_SAME_SCALE = Movement, pooling.AVERAGE_POOL_2D, resampling.RESIZE_BILINEAR
"""By TFLite's quantisation spec, the operators that keep a scale."""


def calibrate_head(
    new: Model, old: NetWeights, heads: Collection[str], samples: Iterable[Feeds]
) -> Model:
    """Widens the ranges of the heads' outputs to what they compute from the samples."""
    (graph, weights), plain = new, dequantize(*new)[0]
    blobs, names = (
        [n.outputs[0] for n in each.nodes if n.name in heads] for each in (graph, plain)
    )

    @jax.jit
    def ranges(weights: NetWeights, feeds: Any) -> list[Any]:
        real = {name: graph.tensors[name].accept(name, x) for name, x in feeds.items()}
        return [(y.min(), y.max()) for y in execute(plain, weights, real, names)]

    seen = [ranges(weights, feeds) for feeds in samples]
    for name, low, high in zip(blobs, np.min(seen, (0, 2)).tolist(), np.max(seen, (0, 2)).tolist()):
        if (t := graph.tensors[name]).quantized and (wider := _widened(t, low, high)) != t:
            graph = _reencoded(graph, name, wider)
    return graph, weights


def _reencoded(graph: Graph, name: str, encoding: Tensor) -> Graph:
    """Gives an encoding to a blob, and to all others that TFLite requires to have the same."""
    old, group = graph.tensors[name], {name}
    tied = [
        {blob for blob in node.inputs + node.outputs if graph.tensors[blob].encodes_like(old)}
        for node in graph.nodes
        if isinstance(node.op, _SAME_SCALE)
    ]
    while more := [each for each in tied if each & group and each - group]:
        group.update(*more)
    fixed = [node for node in graph.nodes if node.op.kind in FIXED]
    if not group.isdisjoint([*graph.inputs, *(node.outputs[0] for node in fixed)]):
        raise Error(
            f"the range of {name!r} is tied to a fixed one, which would clip the new head: start "
            "from net.dequantized(), or use `jaxnn finetune --float`"
        )

    def with_stored_operands(node: Node) -> Node:
        op: Any = node.op
        if isinstance(op, _SAME_SCALE) and not group.isdisjoint(node.outputs):
            for index in (index for index in op.stored if op.ins[index].encodes_like(old)):
                changes = {"scales": encoding.scales, "zero_points": encoding.zero_points}
                op = op.with_operand(index, data=b"", symmetric=False, **changes)
        return replace(node, op=op)

    changed = {blob: graph.tensors[blob].with_encoding_of(encoding) for blob in group}
    return propagate_types(map_nodes(graph, with_stored_operands), changed)


def _widened(tensor: Tensor, low: float, high: float) -> Tensor:
    """The encoding, with a range that also covers some observed values."""
    with located("the new head"):
        check_finite(np.abs([low, high]).max())
    least, most = map(tensor.real, tensor.limits())
    if least <= low and high <= most:
        return tensor
    low, high, info = min(low, least), max(high, most), np.iinfo(tensor.dtype)
    if tensor.bits == 16:  # Its kernels need a zero point of 0.
        return replace(tensor, scales=(float(np.float32(max(-low, high) / info.max)),))
    scale = float(np.float32((high - low) / (info.max - info.min)))
    return replace(tensor, scales=(scale,), zero_points=(round(info.min - low / scale),))
