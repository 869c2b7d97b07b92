"""Between the lines of a `.param` and a graph, whose names are unique and valid Unicode."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from jaxnn.errors import Error, Limit
from jaxnn.graph import Graph, Names, Node, unique_keys
from jaxnn.loaders.ncnn.line import Line, blob_slots
from jaxnn.loaders.ncnn.storage import Storage
from jaxnn.op import Shape
from jaxnn.ops.ncnn import Layer, create_layer, mat
from jaxnn.ops.ncnn.declaration import SHAPE_HINTS, Complaint, Value
from jaxnn.ops.ncnn.plumbing import Input


@dataclass(frozen=True)
class Origin:
    """How a layer stood in its files."""

    name: bytes
    storages: tuple[tuple[str, Storage], ...] = ()


def to_graph(source: str, lines: list[Line], complain: Complaint) -> Graph:
    slots = blob_slots(lines)
    spellings = dict(zip(unique_keys(slots), slots))
    unused_keys = iter(spellings)
    bound: dict[bytes, str] = {}  # As in ncnn, a repeated name means its first blob.
    inputs: dict[str, Shape | None] = {}
    nodes = []
    for key, line in zip(unique_keys(line.name for line in lines), lines):
        for name in line.inputs:
            if name not in bound:  # ncnn lets an application feed a blob that nothing produces.
                bound[name] = next(unused_keys)
                inputs[bound[name]] = None
        sources = tuple(bound[name] for name in line.inputs)
        outputs = tuple(next(unused_keys) for _ in line.outputs)
        for name, blob in zip(line.outputs, outputs):
            bound.setdefault(name, blob)
        op = _layer(line, key, complain)
        if isinstance(op, Input):
            inputs |= dict.fromkeys(outputs, op.shape if min(op.shape) > 0 else None)
        nodes.append(Node(key, op, sources, outputs, Origin(line.name)))
    consumed = {name for node in nodes for name in node.inputs}
    return Graph(
        source,
        tuple(nodes),
        inputs=tuple(inputs),
        outputs=tuple(name for node in nodes for name in node.outputs if name not in consumed),
        input_shapes=tuple(inputs.values()),
        spellings=tuple((key, name) for key, name in spellings.items() if key.encode() != name),
    )


def _layer(line: Line, key: str, complain: Complaint) -> Layer:
    subject = f"{line.where}: layer {key!r} ({repr(line.kind)[1:-1]})"
    try:
        counts = len(line.inputs), len(line.outputs)
        op = create_layer(line.kind, line.params, *counts, lambda s: complain(f"{subject} {s}"))
        if isinstance(op, Input):
            Limit.CELLS.check(math.prod(op.shape))
        return op
    except Error as error:
        raise Error(f"{subject} {error}") from None


def to_lines(graph: Graph, *, spelt: bool = True) -> list[Line]:
    """Lines in which ncnn finds exactly the graph's inputs and outputs.

    With `spelt`, blobs have the names that they had in the file, which may repeat.
    """
    spellings = dict(graph.spellings if spelt else ())

    def blobs(names: Iterable[str]) -> tuple[bytes, ...]:
        return tuple(spellings.get(name) or name.encode() for name in names)

    shapes = dict(zip(graph.inputs, graph.input_shapes))
    lines, outdated = [], False
    for node in _self_describing(graph):
        assert isinstance(node.op, Layer)
        params = dict(node.op.params)
        if isinstance(node.op, Input) and node.outputs:
            shape = shapes.get(node.outputs[0])
            if shape and shape != node.op.shape:
                params, outdated = _input_params(shape), True
        if outdated or len(node.outputs) != node.op.num_outputs:
            params.pop(SHAPE_HINTS, None)
        name = node.origin.name if isinstance(node.origin, Origin) else node.name.encode()
        lines.append(Line(node.op.kind, name, blobs(node.inputs), blobs(node.outputs), params))
    return lines


def _input_params(shape: Shape) -> dict[int, Value]:
    sizes = zip(mat.axes(len(shape)), shape)
    return dict(sorted((Input.declared()[axis].id, size) for axis, size in sizes))


def _self_describing(graph: Graph) -> list[Node]:
    """Adds the layers that a file needs, since it lists neither its inputs nor its outputs."""
    layer_names, blob_names = Names(node.name for node in graph.nodes), Names(graph.blobs)

    def added(kind: str, inputs: list[str], outputs: list[str], shape: Shape | None = None) -> Node:
        params = _input_params(shape) if shape else {}
        op = create_layer(kind, params, len(inputs), len(outputs), print)
        name = layer_names.fresh(f"{kind.lower()}_{(outputs or inputs)[0]}")
        return Node(name, op, tuple(inputs), tuple(outputs))

    produced = {name for node in graph.nodes for name in node.outputs}
    consumed = {name for node in graph.nodes for name in node.inputs}
    declared = zip(graph.inputs, graph.input_shapes)
    nodes = [added("Input", [], [name], shape) for name, shape in declared if name not in produced]
    nodes += graph.nodes

    # An output that is also consumed goes through a Split, and a Noop takes what nothing uses.
    outputs = set(graph.outputs)
    shared = [name for name in graph.outputs if name in consumed and name not in graph.inputs]
    before = {name: blob_names.fresh(f"{name}_whole") for name in shared}
    after = {name: blob_names.fresh(f"{name}_onward") for name in shared}
    result = []
    for node in nodes:
        inputs, tops = _renamed(node.inputs, after.get), _renamed(node.outputs, before.get)
        result.append(replace(node, inputs=inputs, outputs=tops))
        for name in node.outputs:
            if name in before:
                result.append(added("Split", [before[name]], [name, after[name]]))
            elif name not in consumed and name not in outputs:
                result.append(added("Noop", [name], []))
    return result


def _renamed(names: Iterable[str], lookup: Callable[[str], str | None]) -> tuple[str, ...]:
    return tuple(lookup(name) or name for name in names)
