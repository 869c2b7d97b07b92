"""Which operators of a float graph become int8, and which blobs must then share an encoding."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxnn.core import Graph, NetWeights, Node, Tensor
from jaxnn.formats.tflite.quantizer import specification as spec
from jaxnn.passes.cut import before_selection

_HUGE = 1e6
"""A stored number beyond this is a mask, beside which int8 would leave nothing of the data."""


@dataclass
class Plan:
    layers: set[str] = field(default_factory=set)
    sources: dict[str, str | Tensor] = field(default_factory=dict)
    """For each blob that is needed in int8: its encoding, or the blob whose range gives that."""

    def source(self, blob: str) -> str | Tensor:
        while isinstance(found := self.sources[blob], str) and found != blob:
            blob = found
        return found

    def encodings(self, measured: Mapping[str, Tensor]) -> dict[str, Tensor]:
        sources = {blob: self.source(blob) for blob in self.sources}
        return {blob: measured[x] if isinstance(x, str) else x for blob, x in sources.items()}

    @property
    def measured(self) -> list[str]:
        return [blob for blob, source in self.sources.items() if source == blob]


def real_inputs(graph: Graph, node: Node) -> list[str]:
    return [name for name in node.inputs if graph.tensor(name).is_real]


def plan(
    graph: Graph, weights: NetWeights, keep_float: Collection[str], *, float_ends: bool
) -> Plan:
    """After a float operator, those without a kernel stay in float, as converting would only lose.

    So the steps of a layer normalisation do, whose variance int8 cannot hold.
    """
    result, in_int8, rescaled = Plan(), set(graph.inputs), set[str]()
    last = _only_moved_to_outputs(graph) if float_ends else set()
    for node in graph.nodes:
        kind, inputs = node.op.kind, real_inputs(graph, node)
        has_kernel = kind in spec.FILTERS or (kind == "BATCH_MATMUL" and node.name in weights)
        is_wanted = node.name not in keep_float and (has_kernel or in_int8.issuperset(inputs))
        # Joined at the end, a detector's scores would get the steps of its coordinates.
        is_last = kind in spec.JOINING and node.outputs[0] in last
        if (
            not (inputs and is_wanted and _has_int8_form(node.op, weights.get(node.name, {})))
            or is_last
        ):
            continue
        result.layers.add(node.name)
        for name in inputs:
            result.sources.setdefault(name, name)
        for name in () if kind in spec.READING else node.outputs:
            result.sources[name] = spec.FIXED.get(kind, inputs[0] if kind in spec.KEEPING else name)
            in_int8.add(name)
        if kind in spec.JOINING:  # This saves a second rounding.
            own = (n for n in inputs if n in rescaled and len(graph.consumers[n]) == 1)
            result.sources |= {name: node.outputs[0] for name in own if name not in graph.outputs}
        if kind in spec.RESCALING:
            rescaled.update(node.outputs)
    # A detection layer's classes and count must stay exact, and its readers expect floats.
    smooth = [name for name in before_selection(graph) if name in graph.outputs]
    for name in () if float_ends else (*graph.inputs, *smooth):
        if graph.tensor(name).is_real:
            result.sources.setdefault(name, name)
    return result


def _has_int8_form(op: Any, weights: Any) -> bool:
    if op.kind not in spec.KINDS or op.unsupported:
        return False
    if op.kind in spec.FILTERS:
        x, kernel, bias = op.roles
        return (
            x not in op.stored
            and kernel in op.stored
            and (bias in op.stored or not op.operand(bias))
        )
    return all(abs(np.asarray(x)).max(initial=0) < _HUGE for x in weights.values())


def _only_moved_to_outputs(graph: Graph) -> set[str]:
    found: set[str] = set()
    for node in reversed(graph.nodes):
        for name in node.outputs:
            readers: list[Any] = graph.consumers[name]
            if all(each.op.only_moves and found.issuperset(each.outputs) for each in readers):
                found.add(name)
    return found
