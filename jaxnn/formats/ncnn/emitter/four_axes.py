"""Reshapes around the layers that older releases of ncnn run on three axes at most."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxnn.core import Builder, Graph, Model, NetWeights, Node, Shape, rewrite
from jaxnn.loaders.ncnn.releases import FOUR_AXES
from jaxnn.ops.ncnn import mat
from jaxnn.ops.ncnn.reshaping import Reshape


def _merged(op: Any, shape: Shape) -> tuple[Any, Shape]:
    """The layer that does the same on three axes, and their sizes."""
    if op.kind in ("Softmax", "CumulativeSum") and op.axis:
        sizes = shape[: op.axis], shape[op.axis : op.axis + 1], shape[op.axis + 1 :]
        merged = tuple(map(math.prod, sizes if sizes[-1] else (shape[:1], shape[1:3], shape[3:])))
        return op.edited(axis=1 if sizes[-1] else 2), merged
    if op.kind == "LayerNorm":
        return op, (math.prod(shape) // op.affine_size, 1, op.affine_size)
    return op, (shape[0], shape[1] * shape[2], shape[3])


def in_three_axes(
    graph: Graph, weights: NetWeights, shapes: Mapping[str, Shape], kept: set[str]
) -> Model:
    """`kept` are the layers that came from a file, and stay as they are."""

    def reshape(shape: Shape) -> Reshape:
        return Reshape.of(**dict(zip(mat.axes(len(shape)), shape)))

    def wrapped(builder: Builder, node: Node) -> Node:
        if node.op.kind not in FOUR_AXES or node.name in kept:
            return node
        if len(shape := shapes[node.inputs[0]]) < 4:
            return node
        op, merged = _merged(node.op, shape)
        inputs = builder.add(reshape(merged), *node.inputs, name=f"{node.name}/merge")
        name = builder.names.fresh(f"{node.name}/part")
        builder.append(replace(node, op=op, inputs=inputs, outputs=(name,)))
        return Node(name, reshape(shape), (name,), node.outputs)

    return rewrite(graph, weights, wrapped)
