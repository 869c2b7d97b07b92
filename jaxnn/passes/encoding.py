"""Changes to how a typed graph's blobs are encoded."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxnn.errors import Error, warn
from jaxnn.execute import execute
from jaxnn.graph import Graph
from jaxnn.op import NetWeights
from jaxnn.ops.tflite import activation, pooling, resampling
from jaxnn.ops.tflite.declaration import Movement
from jaxnn.tensor import Tensor
from jaxnn.typed import decoded

_SAME_SCALE = Movement, pooling.AVERAGE_POOL_2D, resampling.RESIZE_BILINEAR
_FIXED_SCALE = (
    *(activation.LOGISTIC, activation.TANH, activation.L2_NORMALIZATION),
    *(activation.SOFTMAX, activation.LOG_SOFTMAX),
)
"""By TFLite's quantisation spec, the operators that keep a scale, and those that prescribe one."""


def dequantized(graph: Graph) -> Graph:
    """Every operation in floats, and without those that only converted between encodings."""
    nodes = [replace(node, op=node.op.dequantized()) for node in graph.nodes]
    conversions = {n.name: n for n in nodes if n.op.only_converts and n.inputs}
    # Of a conversion's two names, that of an input or an output of the net stays.
    names: dict[str, str] = {}
    for node in list(conversions.values()):
        source, (target,) = names.get(node.inputs[0], node.inputs[0]), node.outputs
        if target not in graph.outputs:
            names[target] = source
        elif source not in (*graph.inputs, *graph.outputs):
            names = {old: target if new == source else new for old, new in names.items()} | {
                source: target
            }
        else:
            del conversions[node.name]

    def renamed(blobs: Iterable[str]) -> tuple[str, ...]:
        return tuple(names.get(blob, blob) for blob in blobs)

    kept = (
        replace(n, inputs=renamed(n.inputs), outputs=renamed(n.outputs))
        for n in nodes
        if n.name not in conversions
    )
    return consistent(replace(graph, nodes=tuple(kept)))


def consistent(graph: Graph, changed: Mapping[str, Tensor] = {}) -> Graph:
    """Tells each operation how its inputs are now encoded, after a change to their producers."""
    known, nodes = dict(graph.tensors), []
    for node in graph.nodes:
        op = node.op.fed([known[name] for name in node.inputs]) if known else node.op
        if not changed.keys().isdisjoint(node.outputs):
            op = op.giving([changed.get(n, t) for n, t in zip(node.outputs, op.tensors()[1])])
        known |= zip(node.outputs, op.tensors()[1])
        nodes.append(replace(node, op=op))
    return replace(graph, nodes=tuple(nodes))


def covering(
    graph: Graph, weights: NetWeights, layers: Collection[str], samples: Iterable[Any]
) -> Graph:
    """Widens the ranges of some layers' outputs to what they compute from the samples."""
    blobs = {node.name: node.outputs[0] for node in graph.nodes if node.name in layers}
    plain = dequantized(graph)
    names = [node.outputs[0] for node in plain.nodes if node.name in layers]

    @jax.jit
    def ranges(weights: NetWeights, feeds: Any) -> list[Any]:
        real = {name: decoded(name, graph.tensors[name], x) for name, x in feeds.items()}
        return [(y.min(), y.max()) for y in execute(plain, weights, real, names)]

    seen = [ranges(weights, feeds) for feeds in samples]
    tensors = zip(blobs.values(), np.min(seen, (0, 2)).tolist(), np.max(seen, (0, 2)).tolist())
    for name, low, high in tensors:
        if (old := graph.tensors[name]).quantized and (new := _widened(old, low, high)) != old:
            graph = _reencoded(graph, name, new)
    return graph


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
    fixed = [node for node in graph.nodes if isinstance(node.op, _FIXED_SCALE)]
    if not group.isdisjoint([*graph.inputs, *(node.outputs[0] for node in fixed)]):
        warn(
            f"{graph.source}: the range of {name!r} is tied to a fixed one, and clips the new head"
        )
        return graph
    nodes = []
    for node in graph.nodes:
        op: Any = node.op
        if isinstance(op, _SAME_SCALE) and not group.isdisjoint(node.outputs):
            for index in (index for index in op.stored if op.ins[index].encodes_like(old)):
                changes = {"scales": encoding.scales, "zero_points": encoding.zero_points}
                op = op.with_operand(index, data=b"", symmetric=False, **changes)
        nodes.append(replace(node, op=op))
    changed = {blob: graph.tensors[blob].with_encoding_of(encoding) for blob in group}
    return consistent(replace(graph, nodes=tuple(nodes)), changed)


def _widened(tensor: Tensor, low: float, high: float) -> Tensor:
    """The encoding, with a range that also covers some observed values."""
    if not np.isfinite([low, high]).all():
        raise Error("the samples give values that are not finite")
    least, most = map(tensor.real, tensor.limits())
    if least <= low and high <= most:
        return tensor
    low, high, info = min(low, least), max(high, most), np.iinfo(tensor.dtype)
    if tensor.bits == 16:  # Its kernels need a zero point of 0.
        return replace(tensor, scales=(float(np.float32(max(-low, high) / info.max)),))
    scale = float(np.float32((high - low) / (info.max - info.min)))
    return replace(tensor, scales=(scale,), zero_points=(round(info.min - low / scale),))
