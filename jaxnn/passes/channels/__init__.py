"""Finds the channels that must be removed together, and removes them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from jaxnn.core import Builder, Graph, Model, NetWeights, Node, Op, Shape, rewrite, rules
from jaxnn.errors import Error
from jaxnn.passes.bypass import named_blobs
from jaxnn.passes.channels import ncnn, tflite
from jaxnn.passes.channels.flow import FIXED, Channels, Flow, Ids, Links, Site


def _unknown(op: Op, _: Site) -> Flow:
    raise Error("is not understood")


_flow = rules(_unknown, ncnn.FLOWS | tflite.FLOWS)
_resized = rules(lambda op, *_: op, ncnn.RESIZED | tflite.RESIZED)


@dataclass(frozen=True)
class Dependencies:
    """A group is some channels that can only be removed together."""

    flows: Mapping[str, Flow]
    """By layer."""
    blobs: Mapping[str, Channels]
    groups: Ids
    """For the number of each channel, that of its group. The group FIXED stays."""
    opaque: list[Node]
    """The layers that keep channels because they are not understood."""

    @cached_property
    def count(self) -> int:
        return int(self.groups.max()) + 1


def dependencies(graph: Graph, shapes: Mapping[str, Shape]) -> Dependencies:
    """`shapes` has those of the blobs, as far as they are known."""
    links, flows, blobs, opaque = Links(), dict[str, Flow](), dict[str, Any](), []
    shared = {layer for tie in graph.ties for layer, _ in (tie.owner, *tie.borrowers)}
    for node in graph.nodes:
        ends = [[shapes.get(name, ()) for name in each] for each in (node.inputs, node.outputs)]
        site = Site(links, list(map(blobs.get, node.inputs)), *ends)
        is_free = not (node.constant or node.name in shared or node.op.unsupported)
        try:
            is_known = all(name in shapes for name in (*node.inputs, *node.outputs))
            flows[node.name] = (_flow if is_free and is_known else _unknown)(node.op, site)
        except Error:
            opaque += [node] * any(site.inputs)
            for x in site.inputs:
                site.hold(x)
        else:
            blobs |= {name: y for name, y in zip(node.outputs, flows[node.name].outputs) if y}
    for name in named_blobs(graph):
        Site(links, (), (), ()).hold(blobs.get(name))
    rows, columns = (np.concatenate(side) for side in zip([[FIXED]] * 2, *links.pairs))
    edges = coo_array((np.ones(len(rows), bool), (rows, columns)), (links.count,) * 2)
    # Components are numbered in the order of their first members, so that of FIXED is FIXED.
    return Dependencies(flows, blobs, connected_components(edges, directed=False)[1], opaque)


def without(graph: Graph, weights: NetWeights, found: Dependencies, kept: np.ndarray) -> Model:
    """`kept` says for each group whether it stays."""
    stays = kept[found.groups]

    def count(ids: Ids) -> int:
        return int(stays[ids].sum())

    def sizes(name: str) -> dict[int, int]:
        x = found.blobs.get(name)
        return {x.axis: count(x.ids)} if x and not stays[x.ids].all() else {}

    def narrowed(builder: Builder, node: Node) -> Node:
        inputs, outputs = (list(map(sizes, names)) for names in (node.inputs, node.outputs))
        if not any(inputs + outputs):
            return node
        flow, own = found.flows[node.name], dict[str, Any](weights.get(node.name, {}))
        for name, axes in flow.slices.items():
            for axis, ids in axes.items():
                own[name] = np.compress(stays[ids], np.asarray(own[name]), axis)
        if own:
            builder.weights[node.name] = own
        op = flow.edit(count) if flow.edit else node.op
        return replace(node, op=_resized(op, own, inputs, outputs))

    return rewrite(graph, weights, narrowed)
