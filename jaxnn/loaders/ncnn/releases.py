"""The oldest release of ncnn that runs a graph, and a guard that keeps older ones from loading it.

ncnn ignores the parameters, operations and axes that it does not know yet, and returns rubbish.
"""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from jaxnn.core import Graph, Node, rules
from jaxnn.loaders.ncnn.line import Line
from jaxnn.ops.ncnn import LAYER_TYPES
from jaxnn.ops.ncnn.arithmetic import Binary, Unary
from jaxnn.ops.ncnn.declaration import Params
from jaxnn.ops.ncnn.normalization import Region
from jaxnn.ops.ncnn.reduction import Operation
from jaxnn.ops.ncnn.reshaping import NO_BATCH_AXIS
from jaxnn.ops.ncnn.spatial import Spatial

NEWEST = 20261020
_GUARDS: dict[int, dict[str, Params]] = {
    20240820: {"RMSNorm": {2: 0}},
    20241226: {"Spectrogram": {0: 4}},
    20250428: {"Reshape": {6: "1"}},
    20250916: {"Flip": {}},
    20260114: {"RotaryEmbed": {}},
    # Without a batch axis that is a division by 0. Flip stops those that cannot read a string.
    NEWEST: {"Flip": {}, "Reshape": {6: "//(1,0n)"}},
}
"""For each release, layers that no earlier one loads. 20260526 loads nothing that 20260114 does
not, so what it brought needs the release after it."""

FOUR_AXES = {
    "Softmax": 20250428,
    **dict.fromkeys(["Softplus"], 20260114),
    **dict.fromkeys(["AbsVal", "BNLL", "Dropout", "Erf", "Exp", "Log", "Power"], NEWEST),
    **dict.fromkeys(["Threshold", "PReLU", "Scale", "CumulativeSum", "GLU"], NEWEST),
    **dict.fromkeys(["InstanceNorm", "LayerNorm", "RMSNorm", "Normalize", "MVN"], NEWEST),
    **dict.fromkeys(["Quantize", "Dequantize", "Requantize"], NEWEST),
    **dict.fromkeys(["ShuffleChannel", "StatisticsPooling"], NEWEST),
}
"""The types that took three axes at most before some release."""
_SCALED_ONCE = Operation.L1, Operation.LOGSUM, Operation.LOGSUMEXP


def _term(op: Any) -> dict[int, bool]:
    return {20241226: op.int8_mode, NEWEST: getattr(op, "blocks", None)}


_CONDITIONS: dict[str, Callable[[Any], dict[int, Any]]] = {
    "RMSNorm": lambda _: {20240820: True},
    **dict.fromkeys(["RNN", "GRU", "LSTM"], lambda op: {20240820: op.int8_mode}),
    **dict.fromkeys(["Spectrogram", "InverseSpectrogram"], lambda _: {20241226: True}),
    **dict.fromkeys(["Embed", "Gemm"], _term),
    "MultiHeadAttention": lambda op: (
        {20240820: op.scale is not None or op.qdim != op.embed_dim, 20260114: op.kv_cache}
        | _term(op)
    ),
    "Crop": lambda op: {20250428: op.starts_expr, NEWEST: _counts_samples(op)},
    "Interp": lambda op: {20250428: op.size_expr, NEWEST: _counts_samples(op)},
    "Reshape": lambda op: {
        20250428: op.shape_expr,
        NEWEST: {op.input_batch_axis, op.output_batch_axis} != {NO_BATCH_AXIS}
        or _counts_samples(op),
    },
    "Reduction": lambda op: {20250428: op.coeff != 1 and op.operation in _SCALED_ONCE},
    "Flip": lambda _: {20250916: True},
    **dict.fromkeys(["SDPA", "RotaryEmbed", "Shrink"], lambda _: {20260114: True}),
    "ExpandDims": lambda op: {20260114: len(op.axes) > 1},
    "UnaryOp": lambda op: {NEWEST: op.op_type > Unary.TRUNC},
    "BinaryOp": lambda op: {NEWEST: op.op_type > Binary.RATAN2},
    "LRN": lambda op: {NEWEST: op.region_type is Region.ACROSS_CHANNELS and op.bias != 1},
    "MemoryData": lambda op: {NEWEST: any(spec.in_bytes for spec in op.weights())},
}
"""For a layer of each type, whether it needs some releases."""


def _counts_samples(op: Any) -> bool:
    return any(re.search(r"\dn", value) for _, value in op.params if isinstance(value, str))


def _repeats_depth_alone(op: Any) -> bool:
    repeats = op.repeats or [op.tiles if axis == op.axis else 1 for axis in range(4)]
    channels, depth, *_ = (1, 1, 1, *repeats)[-4:]
    return channels == 1 != depth


def _reshaped_rank(op: Any, *_: int) -> int:
    if not (text := op.shape_expr):
        return len(op.target([]))
    depths = (text.count("(", 0, end) - text.count(")", 0, end) for end in range(len(text)))
    return 1 + sum(each == "," and not depth for each, depth in zip(text, depths))


_RANKS: dict[str, Callable[..., int]] = {
    "MemoryData": lambda op: len(op.shape),
    "Reshape": _reshaped_rank,
    "ExpandDims": lambda op, x: x + len(op.axes),
    "Squeeze": lambda op, x: x - len(op.axes),
    "Tile": lambda op, x: max(x, len(op.repeats)),
    "Reduction": lambda op, x: x if op.keepdims else 1 if op.reduce_all else x - len(op.axes),
    "InnerProduct": lambda _, x: 2 if x == 2 else 1,
    "Flatten": lambda *_: 1,
    "Embed": lambda *_: 2,
    "Gemm": lambda op, *_: 2 + op.output_N1M,
    **dict.fromkeys(["Crop", "Interp"], lambda _, x, *__: x),
}
_rank = rules(
    lambda _, *ranks: max(ranks, default=1),
    {LAYER_TYPES[kind]: rule for kind, rule in _RANKS.items()}
    | {Spatial: lambda op, *_: 1 if getattr(op, "global_pooling", 0) else op.rank + 1},
)
"""Of a layer's outputs, without any shapes, since many files declare none."""


def needs(graph: Graph) -> Iterator[tuple[int, Node]]:
    """Each release after 20240410 that a layer needs, and that layer."""
    ranks = {name: len(shape or "chw") for name, shape in zip(graph.inputs, graph.input_shapes)}
    for node in graph.nodes:
        kind, own = node.op.kind, [ranks.get(name, 1) for name in node.inputs]
        ranks |= {name: _rank(node.op, *own) for name in node.outputs if name not in ranks}
        conditions = _CONDITIONS[kind](node.op) if kind in _CONDITIONS else {}
        yield from ((release, node) for release, holds in conditions.items() if holds)
        if kind in FOUR_AXES and own[0] > 3:
            yield FOUR_AXES[kind], node
        if kind == "Tile" and ranks[node.outputs[0]] > 3 and _repeats_depth_alone(node.op):
            yield 20260114, node


def guard(release: int) -> list[Line]:
    """It goes last and is joined to nothing, so it never runs and changes no name or number."""
    layers = [("Noop", {}), *_GUARDS[release].items(), ("Noop", {})]
    names = [b"needs_ncnn_%d_%d" % (release, index) for index in range(len(layers))]
    blobs = [(), *((name,) for name in names[:-1]), ()]
    return [
        Line(kind, name, inputs, outputs, params)
        for (kind, params), name, inputs, outputs in zip(layers, names, blobs, blobs[1:])
    ]


def unguarded(lines: list[Line]) -> list[Line]:
    """A guard is known by its layers, since a `.param.bin` has no names."""

    def layers(part: list[Line]) -> list[Any]:
        return [(line.kind, len(line.inputs), len(line.outputs), line.params) for line in part]

    for known in map(guard, _GUARDS):
        tail = lines[-len(known) :]
        if layers(tail) == layers(known) and all(a.outputs == b.inputs for a, b in pairwise(tail)):
            return lines[: -len(known)]
    return lines
