"""Between the lines of a `.param` and a graph, whose names are unique and valid Unicode."""

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from jaxnn.core import Builder, Graph, Node, Shape, unique_keys
from jaxnn.errors import Error, Limit
from jaxnn.loaders.ncnn.line import Line, blob_slots
from jaxnn.loaders.ncnn.releases import unguarded
from jaxnn.loaders.ncnn.storage import Storage
from jaxnn.ops.ncnn import Layer, create_layer, mat
from jaxnn.ops.ncnn.basic import Input, Noop, Split
from jaxnn.ops.ncnn.declaration import SHAPE_HINTS, Complaint


@dataclass(frozen=True)
class Origin:
    """How a layer stood in its files."""

    name: bytes
    storages: tuple[tuple[str, Storage], ...] = ()


@dataclass(frozen=True)
class GraphOrigin:
    spellings: tuple[tuple[str, bytes], ...]
    """The blobs whose name in the file differs, being repeated or not valid Unicode."""
    is_binary: bool
    checksum: int | None = None
    """Of the layers as they were read. A file with a guard has none, and so gets one again."""


def _checksum(nodes: Iterable[Node]) -> int:
    layers = [
        (node.op.kind, getattr(node.op, "params", ()), node.inputs, node.outputs) for node in nodes
    ]
    return zlib.crc32(repr(layers).encode())


def is_as_loaded(graph: Graph) -> bool:
    """Whether saving would write the very layers of the file that it came from."""
    origin = graph.origin
    return isinstance(origin, GraphOrigin) and origin.checksum == _checksum(graph.nodes)


def is_numbered(graph: Graph) -> bool:
    """Whether it came from a `.param.bin`, whose blobs have numbers for names."""
    return isinstance(graph.origin, GraphOrigin) and graph.origin.is_binary


def to_graph(empty: Graph, lines: list[Line], complain: Complaint, *, is_binary: bool) -> Graph:
    count, lines = len(lines), unguarded(lines)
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
    odd = tuple((key, name) for key, name in spellings.items() if key.encode() != name)
    return replace(
        empty,
        nodes=tuple(nodes),
        inputs=tuple(inputs),
        outputs=tuple(name for node in nodes for name in node.outputs if name not in consumed),
        input_shapes=tuple(inputs.values()),
        origin=GraphOrigin(odd, is_binary, _checksum(nodes) if len(lines) == count else None),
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
    spellings = dict(
        graph.origin.spellings if spelt and isinstance(graph.origin, GraphOrigin) else ()
    )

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
                params, outdated = dict(_input(shape).params), True
        if outdated or len(node.outputs) != node.op.num_outputs:
            params.pop(SHAPE_HINTS, None)
        name = node.origin.name if isinstance(node.origin, Origin) else node.name.encode()
        lines.append(Line(node.op.kind, name, blobs(node.inputs), blobs(node.outputs), params))
    return lines


def _input(shape: Shape | None) -> Input:
    sizes = dict(zip(mat.axes(len(shape)), shape)) if shape else {}
    return Input.of(**{axis: sizes[axis] for axis in Input.declared() if axis in sizes})


def _self_describing(graph: Graph) -> Sequence[Node]:
    """Adds the layers that a file needs, since it lists neither its inputs nor its outputs."""
    builder, outputs = Builder(graph), set(graph.outputs)
    # An output that is also consumed goes through a Split, and a Noop takes what nothing uses.
    shared = [name for name in graph.outputs if graph.consumers[name] and name not in graph.inputs]
    before = {name: builder.names.fresh(f"{name}_whole") for name in shared}
    after = {name: builder.names.fresh(f"{name}_onward") for name in shared}

    def finish(name: str) -> None:
        if name in before:
            builder.add(Split.of(), before[name], name=f"split_{name}", outputs=[name, after[name]])
        elif not graph.consumers[name] and name not in outputs:
            builder.add(Noop.of(), name, name=f"noop_{name}", outputs=[])

    produced = {name for node in graph.nodes for name in node.outputs}
    for name, shape in zip(graph.inputs, graph.input_shapes):
        if name not in produced:
            builder.add(_input(shape), name=f"input_{name}", outputs=[name])
            finish(name)
    for node in graph.nodes:
        builder.append(node.renamed(after, before))
        for name in node.outputs:
            finish(name)
    return builder.finish()[0].nodes
