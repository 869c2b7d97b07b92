"""Finds the channels that must be removed together, and removes them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from jaxnn.core import Builder, Graph, Model, NetWeights, Node, Shape, forms, rewrite
from jaxnn.errors import Error, require
from jaxnn.passes.bypass import named_blobs
from jaxnn.passes.channels.flow import FIXED, Channels, Flow, Ids, Links, Site, flow_of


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
        inputs = list(map(blobs.get, node.inputs))
        try:
            require(not (node.constant or node.name in shared or node.op.unsupported), "is fixed")
            require(shapes.keys() >= {*node.inputs, *node.outputs}, "has unknown shapes")
            given, results = ([shapes[n] for n in each] for each in (node.inputs, node.outputs))
            form = graph.dialect.form(node.op, *given)
            require(given or isinstance(form, forms.Constant), "has only stored operands")
            flows[node.name] = flow_of(form, Site(links, node.op, inputs, given, results))
        except Error:
            opaque += [node] * any(inputs)
            for x in inputs:
                links.hold(x)
        else:
            blobs |= {name: y for name, y in zip(node.outputs, flows[node.name].outputs) if y}
    for name in named_blobs(graph):
        links.hold(blobs.get(name))
    rows, columns = (np.concatenate(side) for side in zip([[FIXED]] * 2, *links.pairs))
    edges = scipy.sparse.coo_array((np.ones(len(rows), bool), (rows, columns)), (links.count,) * 2)
    # Components are numbered in the order of their first members, so that of FIXED is FIXED.
    _, groups = scipy.sparse.csgraph.connected_components(edges, directed=False)
    return Dependencies(flows, blobs, groups, opaque)


def without(graph: Graph, weights: NetWeights, found: Dependencies, kept: np.ndarray) -> Model:
    """`kept` says for each group whether it stays."""
    stays = kept[found.groups]

    def count(ids: Ids) -> int:
        return int(stays[ids].sum())

    tensors = {}
    for name, x in found.blobs.items():
        if not stays[x.ids].all():
            old = graph.tensor(name)
            shape = (count(x.ids) if axis == x.axis else n for axis, n in enumerate(old.shape))
            tensors[name] = replace(old, shape=tuple(shape))

    def narrowed(builder: Builder, node: Node) -> Node:
        if tensors.keys().isdisjoint((*node.inputs, *node.outputs)):
            return node
        flow, own = found.flows[node.name], dict[str, Any](weights.get(node.name, {}))
        for name, axes in flow.slices.items():
            for axis, ids in axes.items():
                own[name] = np.compress(stays[ids], np.asarray(own[name]), axis)
        if own:
            builder.weights[node.name] = own
        form = flow.edit(count) if flow.edit else graph.form(node)
        return replace(node, op=graph.dialect.with_form(node.op, form))

    narrow, arrays = rewrite(graph, weights, narrowed)
    return graph.dialect.propagate_types(narrow, tensors), arrays
