"""Other ranges for the blobs of a quantised graph: wider ones after a new head, or trained ones."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn.core import BLOB_SCALE, Feeds, Graph, Model, NetWeights, Node, Tensor, forms, map_nodes
from jaxnn.core.execution import execute
from jaxnn.errors import Error, located
from jaxnn.formats.tflite.quantizer.specification import FIXED, rule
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
            group = _groups(graph)[name]
            if not group.isdisjoint(_prescribed(graph)):
                raise Error(
                    f"the range of {name!r} is tied to a fixed one, which would clip the new head: "
                    "start from net.dequantized(), or use `jaxnn finetune --float`"
                )
            graph = _reencoded(graph, dict.fromkeys(group, wider))
    return graph, weights


def _groups(graph: Graph) -> dict[str, set[str]]:
    """For each quantised blob, all that TFLite requires to have the same encoding."""
    groups = {name: {name} for name, t in graph.tensors.items() if t.quantized}
    for node in (node for node in graph.nodes if isinstance(node.op, _SAME_SCALE)):
        out = graph.tensor(node.outputs[0])
        alike = [n for n in node.inputs + node.outputs if n in groups]
        joined = set[str]().union(*(groups[n] for n in alike if graph.tensors[n].encodes_like(out)))
        groups |= dict.fromkeys(joined, joined)
    return groups


def _prescribed(graph: Graph) -> set[str]:
    return {*graph.inputs, *(node.outputs[0] for node in graph.nodes if node.op.kind in FIXED)}


def _reencoded(graph: Graph, encodings: Mapping[str, Tensor]) -> Graph:
    """For whole groups. The stored operands that are tied to one follow it."""

    def with_stored_operands(node: Node) -> Node:
        op: Any = node.op
        if isinstance(op, _SAME_SCALE) and (new := encodings.get(node.outputs[0])):
            for index in (index for index in op.stored if op.ins[index].encodes_like(op.out)):
                changes = {"scales": new.scales, "zero_points": new.zero_points}
                op = op.with_operand(index, data=b"", symmetric=False, **changes)
        return replace(node, op=op)

    types = {name: t.with_encoding_of(encodings.get(name, t)) for name, t in graph.tensors.items()}
    return propagate_types(map_nodes(graph, with_stored_operands), types)


def _free_groups(graph: Graph) -> dict[str, set[str]]:
    """By layer, the group of its result, if that has 8 bits and all its users take any scale."""
    fixed, groups = _prescribed(graph), _groups(graph)
    for node in graph.nodes:
        op: Any = node.op
        is_known = rule(op) or isinstance(graph.form(node), forms.Convert | forms.Select)
        if not is_known or (isinstance(op, Movement) and op.is_integer):
            fixed.update(node.inputs + node.outputs)
        elif op.kind == "QUANTIZE" and node.inputs[:1] and node.inputs[0] in graph.inputs:
            fixed.update(node.outputs)  # Its steps may be the shades of the pixels.
    fixed.update(n for n in groups if graph.tensors[n].bits != 8 or graph.tensors[n].scales[1:])
    results = {node.name: groups.get(node.outputs[0]) for node in graph.nodes if node.outputs}
    return {layer: group for layer, group in results.items() if group and group.isdisjoint(fixed)}


def blob_scales(graph: Graph) -> dict[str, float]:
    """One signature has none, since the net that it is a view of would not learn of them."""
    firsts: dict[str, str] = {}
    for layer, group in (
        _free_groups(graph).items() if graph.is_quantized and not graph.view else ()
    ):
        firsts.setdefault(min(group), layer)
    return {layer: graph.tensors[blob].scales[0] for blob, layer in firsts.items()}


def with_blob_scales(graph: Graph, changes: Mapping[str, tuple[float, float]]) -> Graph:
    """A trained part may have had several groups where the whole has one. The widest holds."""
    encodings, groups = dict[str, Tensor](), _free_groups(graph)
    for layer, (old, new) in sorted(changes.items(), key=lambda item: item[1][1]):
        if layer in groups and (t := graph.tensors[min(groups[layer])]).scales == (old,):
            encodings |= dict.fromkeys(groups[layer], replace(t, scales=(float(np.float32(new)),)))
    return _reencoded(graph, encodings) if encodings else graph


def tied(graph: Graph, weights: NetWeights) -> NetWeights:
    """Gives a trained scale to its whole group. A layer that reads it is simulated too."""
    if not (trained := [layer for layer, own in weights.items() if BLOB_SCALE in own]):
        return weights
    groups, arrays = _free_groups(graph), dict(weights)
    scales = {blob: weights[n][BLOB_SCALE] for n in trained for blob in groups.get(n, ())}
    for node in graph.nodes:
        if not scales.keys().isdisjoint(node.inputs + node.outputs):
            own = jnp.float32((*graph.tensor(node.outputs[0]).scales, 1)[0])
            scale = scales.get(node.outputs[0], own)
            arrays[node.name] = {**weights.get(node.name, {}), BLOB_SCALE: scale}
    return arrays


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
