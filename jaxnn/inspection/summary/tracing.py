"""Finds shapes and FLOPs a layer at a time, so that an unknown one hides only what follows it."""

import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import jax
import numpy as np

from jaxnn.core import Batch, Graph, Node, Op, Shape, calling
from jaxnn.core.execution import LayerError, apply
from jaxnn.errors import Error, quoted
from jaxnn.inspection.summary import flops
from jaxnn.layers import cpu

Shapes = Mapping[str, Shape | None]


@dataclass
class Trace:
    """Each has only what is known: the shapes by blob, and the others by layer."""

    shapes: dict[str, Shape] = field(default_factory=dict)
    flops: dict[str, int] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _Value:
    """What is known of a blob without running the net."""

    shape: Shape
    dtype: np.dtype = field(default=np.dtype("float32"))
    batched: bool = False
    data: bytes | None = None
    """The elements of a blob that is computed from shapes alone."""

    @classmethod
    def of(cls, blob: Any) -> "_Value":
        x: Any = blob.data if isinstance(blob, Batch) else blob
        data = x.tobytes() if isinstance(x, np.ndarray) else None
        return cls(x.shape, x.dtype, isinstance(blob, Batch), data)

    def stand_in(self) -> Any:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    def blob(self, tracer: Any) -> Any:
        x = tracer
        if self.data is not None:
            x = np.frombuffer(self.data, self.dtype).reshape(self.shape)
        return Batch(x) if self.batched else x


def trace(graph: Graph, shapes: Sequence[Sequence[int] | None]) -> Trace:
    """A layer that refuses the given shapes raises. With the file's own, it has a problem."""
    hinted = graph.dialect.shape_hints(graph)
    values = _inputs(graph, shapes, hinted)
    feeds = {name: value.stand_in() for name, value in values.items() if 0 not in value.shape}
    result, traced = Trace(), cache(_traced)  # Deep nets repeat a few layers.

    def follow(node: Node) -> Sequence[_Value]:
        inputs = tuple(values[name] for name in node.inputs)
        if node.op.unsupported:
            fits = all(hinted.get(name) == values[name].shape for name in node.inputs)
            return [
                _Value(hinted[name], np.dtype(graph.tensor(name).held_as))
                for name in node.outputs
                if fits and name in hinted
            ]
        outputs, result.flops[node.name] = traced(graph.dialect.quantizer.float_op(node.op), inputs)
        return outputs

    declared = set(graph.inputs)
    for node in graph.nodes:
        if node.op.unsupported:
            result.problems[node.name] = f"cannot run: {node.op.unsupported}"
        if not node.inputs and declared.issuperset(node.outputs):
            result.flops[node.name] = 0
        elif all(name in values for name in node.inputs):
            try:
                values.update(zip(node.outputs, follow(node)))
            except Error as error:
                got = " and ".join(str(values[name].shape) for name in node.inputs)
                result.problems[node.name] = f"{error}; it got {got or 'no input'}"
                if any(shape is not None for shape in shapes):
                    with calling.explained(graph, feeds, node.outputs):
                        raise LayerError(f"{node} {result.problems[node.name]}") from error
    result.shapes = {name: value.shape for name, value in values.items()}
    return result


def _traced(op: Op, inputs: tuple[_Value, ...]) -> tuple[list[_Value], int]:
    outputs: list[_Value] = []

    def run(weights: Any, tracers: Sequence[Any]) -> None:
        outputs.extend(map(_Value.of, apply(op, weights, list(map(_Value.blob, inputs, tracers)))))

    weights = {spec.name: jax.ShapeDtypeStruct(spec.shape, np.float32) for spec in op.weights()}
    with cpu.disabled():  # The CPU forms would hide a convolution in plain products.
        jaxpr = jax.make_jaxpr(run)(weights, [value.stand_in() for value in inputs]).jaxpr
    return outputs, flops.count(jaxpr)


def _inputs(
    graph: Graph, shapes: Sequence[Sequence[int] | None], hinted: Shapes
) -> dict[str, _Value]:
    required = [name for name in graph.inputs if name not in graph.caches]
    if len(shapes) not in (0, len(required), len(graph.inputs)):
        raise Error(f"takes a shape for each input ({quoted(required)}), but got {len(shapes)}")
    given = dict(zip(required if len(shapes) == len(required) else graph.inputs, shapes))
    values = {}
    for name, shape in zip(graph.inputs, graph.input_shapes):
        if given.get(name) is not None:
            shape = graph.dialect.whole_shape(graph, name, _checked(name, given[name]))
        elif name in graph.caches:
            shape = (0,)
        elif shape is None or graph.free_axes(name):
            shape = hinted.get(name)
        if shape is not None:
            values[name] = _Value(shape, np.dtype(graph.tensor(name).held_as))
    return values


def _checked(name: str, shape: Any) -> Shape:
    with suppress(TypeError):
        sizes = tuple(map(operator.index, shape)) if isinstance(shape, tuple | list) else ()
        if sizes and all(0 < size < 2**31 for size in sizes):
            return sizes
    what = repr(shape) if isinstance(shape, tuple | list | int | str) else type(shape).__name__
    raise Error(f"input {name!r} needs a shape of positive sizes, like (3, 224, 224), not {what}")
