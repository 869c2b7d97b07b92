"""Folds scaling, shifting and activations into the layer before them, as ncnnoptimize does."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from jaxnn.core import Builder, Graph, Model, NetWeights, Node, Op, Shape, Weights, forms, rewrite
from jaxnn.errors import Error, require
from jaxnn.passes.bypass import named_blobs

_DEVIATION_FOR_ZERO = 1e-4
_RELU_RANGE = 0.0, float(np.finfo(np.float32).max)


def ranks_of(shapes: Mapping[str, Shape]) -> dict[str, int]:
    return {name: len(shape) for name, shape in shapes.items()}


def fold(
    graph: Graph,
    weights: NetWeights,
    ranks: Mapping[str, int],
    may_change: Callable[[Node], bool],
) -> Model:
    """A layer keeps its name, and takes the output of the last that it absorbs.

    `ranks` has those of the blobs, as far as they are known.
    """
    absorbed, named = set[str](), named_blobs(graph)
    by_layer = dict[Any, Weights](weights)
    constants = {
        node.outputs[0]: node.name
        for node in graph.nodes
        if isinstance(graph.form(node), forms.Constant) and node.outputs and may_change(node)
    }

    def made(node: Node, form: forms.Form) -> Op:
        op = graph.dialect.with_form(node.op, form)
        require(graph.dialect.form(op).activation == form.activation, "has lost its activation")
        return op

    def joined(node: Node, own: Weights, after: Node) -> tuple[Op, Weights] | None:
        form, second = graph.form(node), graph.form(after)
        if isinstance(second, forms.Activation):
            both = _in_turn(form.activation, second)
            return (made(node, replace(form, activation=both)), own) if both else None
        if isinstance(form, forms.Linear) and form.scalable and not form.activation:
            spatial = len(form.kernel) - 2
            rank = spatial and len(graph.dialect.batch_shape) + 1 + spatial
            key, form = "weight", replace(form, has_bias=True)
        elif isinstance(form, forms.BatchNorm):
            key, rank = "scale", 0
        else:
            return None
        if not (rank := ranks.get(node.outputs[0], rank)):
            return None
        sources = [constants.get(name) for name in after.inputs[1:]] or [after.name]
        theirs = {name: np.asarray(x) for name, x in by_layer.get(sources[0], {}).items()}
        count = own[key].shape[-1]
        # Only the number of channels is known. Were all axes that long, no operand could be
        # taken for the channels' unless it always is.
        if not (affine := _affine(graph, after, theirs, (count,) * rank)):
            return None
        if not all(np.size(x) == 1 or np.size(x) == x.shape[form.axis] == count for x in affine):
            return None
        factor, shift = (np.float32(np.ravel(x)) for x in affine)
        kernel, bias = np.asarray(own[key]), np.float32(own.get("bias", np.zeros(count)))
        new: Any = {key: kernel if (factor == 1).all() else kernel * factor}
        op = made(node, replace(form, activation=second.activation))
        return op, {**own, **new, "bias": bias * factor + shift}

    def absorbing(builder: Builder, node: Node) -> Node | None:
        if node.name in absorbed:
            return None
        while may_change(node) and len(node.outputs) == 1 and node.outputs[0] not in named:
            after, *others = graph.consumers[node.outputs[0]] or [node, node]
            if others or not may_change(after) or after.inputs[0] != node.outputs[0]:
                break
            found = None
            with suppress(Error):  # The format has no such op.
                found = joined(node, builder.weights.get(node.name, {}), after)
            if not found:
                break
            node = replace(node, op=found[0], outputs=after.outputs)
            builder.weights |= {node.name: found[1]} if found[1] else {}
            absorbed.add(after.name)
        return node

    folded, arrays = rewrite(graph, weights, absorbing)
    unused = {
        layer
        for name, layer in constants.items()
        if graph.consumers[name] and not folded.consumers[name] and name not in graph.outputs
    }
    return rewrite(folded, arrays, lambda _, node: None if node.name in unused else node)


def _in_turn(first: forms.Activation | None, second: forms.Activation) -> forms.Activation | None:
    """Two clamps are one, if their ranges meet."""
    if not first:
        return second
    ranges = [{"relu": _RELU_RANGE, "clip": x.params}.get(x.name) for x in (first, second)]
    if not (ranges[0] and ranges[1]):
        return None
    low, high = max(ranges[0][0], ranges[1][0]), min(ranges[0][1], ranges[1][1])
    return forms.Activation("clip", (low, high)) if low <= high else None


def _affine(graph: Graph, node: Node, own: Any, shape: Shape) -> tuple[Any, Any] | None:
    """The factor and the shift that a layer applies, each a number or of its input's rank."""
    match form := graph.dialect.form(node.op, shape):
        case forms.Affine() if len(node.inputs) == 1:
            factor, shift = own.get("scale", 1), own.get("bias", 0)
            if isinstance(form, forms.BatchNorm):
                deviation = np.sqrt(own["var"] + form.eps)
                factor = factor / np.where(deviation == 0, _DEVIATION_FOR_ZERO, deviation)
                shift = shift - own["mean"] * factor
            along = [-1 if axis == form.axis % len(shape) else 1 for axis in range(len(shape))]
            return np.reshape(factor, along), np.reshape(shift, along)
        case forms.Elementwise() if form.scalar is not None:
            value: Any = np.float32(form.scalar)
        case forms.Elementwise() if len(own) == 1 and len(node.inputs) < 3:
            (value,) = own.values()
            if value.ndim > len(shape):
                return None
            aligned = node.op.conform(shape, value.shape)[1] if node.inputs[1:] else value.shape
            value = value.reshape((1,) * (len(shape) - len(aligned)) + aligned)
        case _:
            return None
    if form.name == "div":
        return (1 / value, 0) if np.all(value) else None
    known = {"add": (1, value), "sub": (1, -value), "rsub": (-1, value), "mul": (value, 0)}
    return known.get(form.name)
