"""Between the float and the int8 form of an ncnn graph."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxnn.errors import Error
from jaxnn.execute import Feeds
from jaxnn.graph import Graph, Model, Node
from jaxnn.layers.int8 import LARGEST
from jaxnn.op import NetWeights, Role
from jaxnn.ops.ncnn.int8 import Calibrated, Quantizable, int8_padding
from jaxnn.ops.ncnn.normalization import Scale
from jaxnn.ops.ncnn.plumbing import Split
from jaxnn.ops.ncnn.quantization import Quantize
from jaxnn.ops.ncnn.slicing import Padding
from jaxnn.passes.calibration import activation_scales
from jaxnn.passes.requantizing import fused, unfused

Scales = Mapping[str, Mapping[str, Any]]
"""Some of the scales of each layer, by the names of its weights."""


def candidates(graph: Graph) -> list[Node]:
    """The layers that can be quantised, in their int8 form."""
    forms = ((node, node.op.quantized()) for node in graph.nodes)
    return [replace(node, op=op) for node, op in forms if op]


def calibrated(
    graph: Graph, weights: NetWeights, nodes: Iterable[Node], samples: Iterable[Feeds], method: str
) -> Scales:
    """The input scales of those int8 layers that need one."""
    blobs = {node.name: node.inputs[0] for node in nodes if isinstance(node.op, Calibrated)}
    scales = activation_scales(graph, weights, samples, list(blobs.values()), method)
    return {
        name: {"input_scale": np.array([scales[blob]], np.float32)} for name, blob in blobs.items()
    }


def quantized(graph: Graph, weights: NetWeights, nodes: Iterable[Node], scales: Scales) -> Model:
    """Puts in int8 layers. A kernel without given scales gets those that just fit it."""
    arrays, chosen = dict(weights), {node.name: node for node in nodes}
    for name, node in chosen.items():
        assert isinstance(node.op, Quantizable)
        own: dict[str, Any] = {**weights.get(name, {}), **scales.get(name, {})}
        specs = {spec.name: spec for spec in node.op.weights()}
        for spec in specs.values():
            if spec.grid and spec.grid.scale not in own:
                kernel, shape = np.asarray(own[spec.name]), specs[spec.grid.scale].shape
                own[spec.grid.scale] = spec.grid.fitted(kernel, shape, node.op.weight_steps)
        if value := getattr(node.op, "pad_value", 0):  # An int8 layer takes it in steps.
            steps = np.clip(np.rint(value * own["input_scale"][0]), -LARGEST, LARGEST)
            chosen[name] = replace(node, op=node.op.edited(pad_value=float(steps)))
        arrays[name] = own
    # A kernel that was stored in floats is now to be stored in steps.
    fresh = {name: replace(node, origin=_unstored(node)) for name, node in chosen.items()}
    return fused(replace(graph, nodes=tuple(fresh.get(n.name, n) for n in graph.nodes)), arrays)


def _unstored(node: Node) -> Any:
    origin: Any = node.origin
    return origin and replace(origin, storages=())


def dequantized(graph: Graph, weights: NetWeights, *, rounded: bool = True) -> Model:
    """Every layer in floats, with the kernels that its steps stand for, or those that it holds."""
    arrays, nodes = dict(weights), []
    gains: dict[str, Any] = dict.fromkeys(graph.int8_inputs, 1)  # From a float blob to its steps.
    for node in graph.nodes:
        op, own = node.op, {key: np.asarray(w) for key, w in weights.get(node.name, {}).items()}
        gain = gains.get(node.inputs[0]) if node.inputs else None
        if node.outputs and node.outputs[0] in graph.int8_blobs:
            gains |= dict.fromkeys(
                node.outputs, own.get("output_scale", 1 if gain is None else gain)
            )
        if isinstance(op, Quantizable) and op.term:
            arrays[node.name] = _real_weights(op, own, gain, rounded)
            node = replace(node, op=op.dequantized(), origin=_unstored(node))
            if value := getattr(op, "pad_value", 0):
                value = int8_padding(value) / (own["input_scale"] if gain is None else gain)
                node = replace(node, op=op.dequantized().edited(pad_value=np.float32(value).item()))
        elif isinstance(op, Padding) and gain is not None:
            node = replace(
                node, op=op.edited(value=np.float32(int8_padding(op.value) / gain).item())
            )
        elif isinstance(op, Quantize) and op.scale_data_size > 1:
            node = replace(node, op=Scale.create({0: op.scale_data_size}, 1, 1, print))
        elif isinstance(op, Quantize):
            gains[node.outputs[0]] = own["scale"]
            node = replace(node, op=Split.create({}, 1, 1, print))
        elif op.is_quantized:
            raise Error(f"{node} has no float form")
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes), int8_inputs=frozenset()), arrays


def _real_weights(op: Quantizable, own: dict[str, Any], gain: Any, rounded: bool) -> dict[str, Any]:
    real = dict(own)
    for spec in op.weights():
        if grid := spec.grid:
            kernel, scale = own[spec.name], own[grid.scale]
            if rounded:
                kernel = grid.steps(kernel, scale) / grid.factor(scale, spec.shape)
            kernel = kernel * grid.spread(np.isfinite(scale) & (scale != 0), spec.shape)
            if (factors := own.get(f"{spec.name}_input_scale")) is not None:
                kernel = kernel * factors[:, None]
            real[spec.name] = (
                kernel if gain is None else kernel * (gain / own.get("input_scale", 1))
            )
    return {spec.name: real[spec.name] for spec in op.dequantized().weights()}


def rescaled(graph: Graph, weights: NetWeights, old: NetWeights, samples: Iterable[Feeds]) -> Model:
    """Scales for the layers that a new head gave fresh weights, with room for them to grow."""
    names: Collection[str] = {name for name in weights if weights[name] is not old.get(name)}
    arrays, fresh = dict(weights), [n for n in graph.nodes if n.name in names and n.op.is_quantized]
    for node in fresh:
        own: dict[str, Any] = dict(weights[node.name])
        for spec in node.op.weights():
            if spec.role is Role.ACTIVATION_SCALE:  # So that it agrees with its neighbours.
                own[spec.name] = old[node.name][spec.name]
            elif grid := spec.grid:
                largest = max(float(abs(w[spec.name]).max()) for w in (own, old[node.name]))
                steps = min(LARGEST, grid.limits[1])
                own[grid.scale] = np.full(own[grid.scale].shape, steps / largest, np.float32)
        arrays[node.name] = own
    graph, arrays = unfused(graph, arrays)  # type: ignore[assignment]
    from_floats = [n for n in fresh if graph.int8_blobs.isdisjoint(n.inputs[:1])]
    scales = calibrated(*dequantized(graph, arrays), from_floats, samples, "percentile")
    return fused(graph, {name: {**own, **scales.get(name, {})} for name, own in arrays.items()})
