"""Folds scaling, shifting and activations into the layer before them, as ncnnoptimize does."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxnn.core import Builder, Graph, Model, NetWeights, Node, Op, Shape, Weights, forms, rewrite
from jaxnn.errors import Error, require
from jaxnn.passes.bypass import named_blobs

_DEVIATION_FOR_ZERO = 1e-4
_APART = "cannot absorb the layer after it"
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
    constants = {
        node.outputs[0]: node.name
        for node in graph.nodes
        if isinstance(graph.form(node), forms.Constant) and node.outputs and may_change(node)
    }

    def joined(node: Node, own: Weights, after: Node) -> tuple[Op, Weights]:
        """Raises `Error` if the two layers cannot be one."""
        form, second = graph.form(node), graph.form(after)
        if isinstance(second, forms.Activation):
            form = replace(form, activation=_in_turn(form.activation, second))
        else:
            require(not form.activation and constants.keys() >= {*after.inputs[1:]}, _APART)
            theirs = weights.get(constants[after.inputs[1]] if after.inputs[1:] else after.name, {})
            form, own = _scaled(graph, form, own, ranks.get(node.outputs[0], 0), after, theirs)
            form = replace(form, activation=second.activation)
        op = graph.dialect.with_form(node.op, form)
        require(graph.dialect.form(op).activation == form.activation, _APART)
        return op, own

    def absorbing(builder: Builder, node: Node) -> Node | None:
        if node.name in absorbed:
            return None
        while may_change(node) and len(node.outputs) == 1 and node.outputs[0] not in named:
            after, *others = graph.consumers[node.outputs[0]] or [node, node]
            if others or not may_change(after) or after.inputs[0] != node.outputs[0]:
                break
            try:
                op, own = joined(node, builder.weights.get(node.name, {}), after)
            except Error:
                break
            node = replace(node, op=op, outputs=after.outputs)
            if own:
                builder.weights[node.name] = own
            absorbed.add(after.name)
        return node

    folded, arrays = rewrite(graph, weights, absorbing)
    unused = {
        layer
        for name, layer in constants.items()
        if graph.consumers[name] and not folded.consumers[name] and name not in graph.outputs
    }
    return rewrite(folded, arrays, lambda _, node: None if node.name in unused else node)


def _in_turn(first: forms.Activation | None, second: forms.Activation) -> forms.Activation:
    """Two clamps are one, if their ranges meet."""
    if not first:
        return second
    require({first.name, second.name} <= {"relu", "clip"}, _APART)
    lows, highs = zip(first.params or _RELU_RANGE, second.params or _RELU_RANGE)
    require(max(lows) <= min(highs), _APART)
    return forms.Activation("clip", (max(lows), min(highs)))


def _scaled(
    graph: Graph, form: forms.Form, own: Weights, rank: int, after: Node, theirs: Weights
) -> tuple[forms.Form, Weights]:
    """A layer's form and weights, with the factor and the shift of the next layer in them."""
    if isinstance(form, forms.Linear) and form.scalable:
        key, form = "weight", replace(form, has_bias=True)
        if not rank and (window := form.kernel[:-2]):
            rank = len(graph.dialect.batch_shape) + len(window) + 1
    elif isinstance(form, forms.BatchNorm):
        key = "scale"
    else:
        raise Error(_APART)
    require(rank, _APART)
    kernel, count = np.asarray(own[key]), own[key].shape[-1]
    # Of the blob's shape, only the channels are known. The worst case is that every axis is as
    # long, since ncnn could then lay a vector along another one.
    affine = _affine(graph, after, {k: np.asarray(x) for k, x in theirs.items()}, (count,) * rank)
    require(
        all(np.size(x) == 1 or np.size(x) == x.shape[form.axis] == count for x in affine), _APART
    )
    factor, shift = (np.float32(np.ravel(x)) for x in affine)
    bias = np.asarray(own.get("bias", np.zeros(count)), np.float32)
    new: Any = {key: kernel if (factor == 1).all() else kernel * factor}
    return form, {**own, **new, "bias": bias * factor + shift}


def _affine(graph: Graph, node: Node, own: Any, shape: Shape) -> tuple[Any, Any]:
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
        case forms.Elementwise() if len(own) == 1:
            (value,) = own.values()
            require(value.ndim <= len(shape), _APART)
            aligned = node.op.conform(shape, value.shape)[1] if node.inputs[1:] else value.shape
            value = value.reshape((1,) * (len(shape) - len(aligned)) + aligned)
        case _:
            raise Error(_APART)
    if form.name == "div" and np.all(value):
        return 1 / value, 0
    known = {"add": (1, value), "sub": (1, -value), "rsub": (-1, value), "mul": (value, 0)}
    require(form.name in known, _APART)
    return known[form.name]
