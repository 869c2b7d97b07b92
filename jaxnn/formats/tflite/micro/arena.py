"""The smallest arena in which TFLite Micro allocates a model.

Records of tensors and operators fill it from the end. Its start holds first what preparing and
planning need, and then the blobs, where a greedy planner has put them.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxnn.core import Graph, Memory, Node, Shape, Source, Tensor
from jaxnn.formats.tflite.micro import kernels
from jaxnn.formats.tflite.micro.kernels import aligned, size
from jaxnn.loaders.tflite import origin
from jaxnn.ops.tflite.arithmetic import DEQUANTIZE
from jaxnn.ops.tflite.control_flow import Literal
from jaxnn.ops.tflite.variables import Unassigned

_ALLOCATORS = 464
"""With those that record, as in the Python package. A plain interpreter's are smaller."""
_SUBGRAPH, _TENSOR, _OPERATOR, _VARIABLE, _POINTER = 24, 24, 64, 40, 8
_REQUEST, _SPARE_REQUESTS, _LIFETIME, _PLACEMENT = 16, 12, 32, 40
"""What it needs for a while: for each scratch buffer, each tensor, and each one that it places."""


@dataclass
class _Buffer:
    size: int
    first: int = -1
    last: int = -1
    offset: int = -1
    """Where the file's own plan of memory puts it, if there is one."""


def arena(graph: Graph, shapes: Mapping[str, Shape]) -> Memory:
    """It suits both the graph's file and the one that saving writes.

    A blob that is not in `shapes` has the shape that the file declares.
    """
    main, *others = sorted([graph, *graph.siblings], key=origin.position)
    model = _Allocation()
    model.visit(main, shapes if main is graph else {})
    running = model.blobs + model.scratch
    for other in others:
        model.visit(other, shapes if other is graph else {})
    # Other entry points never run. They get no lifetimes, and so share no memory among themselves.
    every = model.blobs + model.scratch
    idle = sum(aligned(b.size) for b in every) - sum(aligned(b.size) for b in running)
    as_saved = [replace(buffer, offset=-1) for buffer in running]
    planned = max(idle, _planned(running), 0 if as_saved == running else _planned(as_saved))

    records, preparing = model.records(), 0
    for op in model.ops:
        records += sum(map(aligned, kernels.kept(op)))
        preparing = max(preparing, records + kernels.inspected(op))
    records += aligned(_POINTER * len(model.scratch)) + sum(map(aligned, model.states))
    planning = (
        aligned(_POINTER * len(model.visited))
        + _LIFETIME * (model.tensors + len(model.scratch))
        + _PLACEMENT * sum(buffer.size > 0 for buffer in every)
    )
    ends = sum(
        aligned(_POINTER * len(side)) + sum(kernels.described(main.tensor(n)) for n in side)
        for side in (main.inputs, main.outputs)
    )
    requests = _REQUEST * (_SPARE_REQUESTS + len(model.scratch))
    most = max(requests + max(preparing, records + planning), records + ends + planned)

    is_resized = any(shapes.get(n, x) != x for n, x in zip(graph.inputs, graph.input_shapes))
    is_known = not is_resized or graph.blobs.issubset(shapes)
    is_known &= not any(op.kind in kernels.UNMEASURED for op in model.ops)
    lacking = dict.fromkeys(filter(None, map(kernels.lacks, model.ops)))
    return Memory(aligned(most) if is_known else None, "TFLite Micro arena", tuple(lacking))


def operators(graph: Graph) -> list[Any]:
    """Those that the graph's file has, in all its subgraphs."""
    model = _Allocation()
    for entry in graph, *graph.siblings:
        model.visit(entry, {})
    return model.ops


class _Allocation:
    """Goes through a model as the allocator does, and collects what it makes room for."""

    def __init__(self) -> None:
        self.ops: list[Any] = []
        self.blobs: list[_Buffer] = []
        self.scratch: list[_Buffer] = []
        self.states: list[int] = []
        self.variables: dict[str, int] = {}
        self.visited: dict[int, list[_Buffer]] = {}
        self.tensors, self._step = 0, 0

    def records(self) -> int:
        """The bytes that are taken before any operator is prepared."""
        own = (kernels.KERNELS[op.kind].bytes for op in self.ops if op.kind in kernels.KERNELS)
        tables = _SUBGRAPH * len(self.visited) + _TENSOR * self.tensors + _OPERATOR * len(self.ops)
        variables = [2 * _POINTER, _VARIABLE * len(self.variables), *self.variables.values()]
        held = sum(map(aligned, variables)) if self.variables else 0
        return _ALLOCATORS + aligned(tables + sum(own)) + held

    def visit(self, graph: Graph, shapes: Mapping[str, Shape]) -> None:
        if id(graph) in self.visited:  # What it holds then lasts from its first call to this.
            self._use(*self.visited[id(graph)])
            return

        def typed(name: str) -> Tensor:
            return replace(tensor := graph.tensor(name), shape=shapes.get(name, tensor.shape))

        file, blobs = origin.of(graph), {n: _Buffer(size(typed(n))) for n in origin.blobs(graph)}
        self.visited[id(graph)] = list(blobs.values())
        self.blobs += blobs.values()
        if is_as_read := file.layers == len(graph.nodes):
            data = dict(file.metadata).get(origin.PLAN, b"")
            plan = np.frombuffer(data, np.int32, len(data) // 4)
            for name, offset in zip(file.tensors, plan[3:].tolist()):
                blobs.get(name, _Buffer(0)).offset = offset
        count = len(blobs) + _stored_tensors(graph)
        unused = max(len(file.tensors) - count, 0) if is_as_read else 0
        self.blobs += [_Buffer(1)] * unused
        self.tensors += count + unused

        self._use(*(blobs[name] for name in graph.inputs))
        for node in graph.nodes:
            op: Any = node.op
            if op.kind == "VAR_HANDLE":  # Its result lies in its own record.
                blobs[node.outputs[0]].size = 0
            own = [t for t in op.operands if t and t.source is not Source.COMPUTED]
            self.variables |= {t.variable: size(t) for t in op.results if t.variable}
            self.states += [size(t) for t in own if t.source is Source.STATE]
            private = [_Buffer(size(t)) for t in own if t.source is Source.SCRATCH]
            for tensor in (t for t in own if t.dequantized):
                unpacking = DEQUANTIZE(operands=(tensor,), results=(Tensor(tensor.shape),))
                # The reader has folded it into the weight. A file may have it at its very start.
                first = 0 if is_as_read and not kernels.lacks(unpacking) else -1
                private.append(_Buffer(size(unpacking.out), first))
                self._run(unpacking, private[-1:], [])
            self.blobs += private + [_Buffer(size(t)) for t in op.intermediates]
            if not isinstance(op, Literal | Unassigned):
                inputs, outputs = (
                    [blobs[name] for name in side if name in blobs]
                    for side in (node.inputs, node.outputs)
                )
                self._run(_as_run(node, typed), outputs, inputs + private)
        self._use(*(blobs[name] for name in graph.outputs if name in blobs))

    def _run(self, op: Any, outputs: list[_Buffer], inputs: list[_Buffer]) -> None:
        self._step += 1
        self.ops.append(op)
        self.scratch += [_Buffer(n, self._step, self._step) for n in kernels.scratch(op)]
        self._use(*outputs)
        for _, inner in getattr(op, "subgraphs", ()):
            self._step += 1
            self.visit(inner, {})
        self._use(*inputs, *outputs)

    def _use(self, *buffers: _Buffer) -> None:
        for buffer in buffers:
            buffer.first = self._step if buffer.first < 0 else buffer.first
            buffer.last = self._step


def _stored_tensors(graph: Graph) -> int:
    """How many tensors saving writes that are not blobs. Equal constants with a name are one."""
    count, shared = 0, set[Tensor]()
    for node in graph.nodes:
        op: Any = node.op
        count += len(op.intermediates)
        for index, t in enumerate(op.operands):
            if t and t.source is Source.STORED and t.name and index not in op.stored:
                shared.add(t)
            elif t and t.source is not Source.COMPUTED:
                count += 1 + t.dequantized
    return count + len(shared)


def _as_run(node: Node, typed: Callable[[str], Tensor]) -> Any:
    """The node's operator, with the shapes and the types that its kernel sees."""
    op: Any = node.op
    inputs = map(typed, node.inputs)

    def seen(tensor: Tensor) -> Tensor:
        if tensor.source is Source.COMPUTED:
            return next(inputs)
        return Tensor(tensor.shape) if tensor.dequantized else tensor

    operands = tuple(t and seen(t) for t in op.operands)
    return replace(op, operands=operands, results=tuple(map(typed, node.outputs)))


def _planned(buffers: list[_Buffer]) -> int:
    """Each goes into the lowest gap that it fits: the largest first, and of equal ones the last."""
    alive: dict[int, list[tuple[int, int]]] = defaultdict(list)
    born: dict[int, list[tuple[int, int]]] = defaultdict(list)
    top = 0
    for buffer in sorted(buffers, key=lambda b: (b.offset >= 0, aligned(b.size)))[::-1]:
        steps, room, offset = range(buffer.first, buffer.last + 1), aligned(buffer.size), 0
        for start, end in sorted(alive[steps[0]] + [x for step in steps[1:] for x in born[step]]):
            if start - offset >= room:
                break
            offset = max(offset, end)
        offset = offset if buffer.offset < 0 else buffer.offset
        born[steps[0]].append(place := (offset, offset + room))
        for step in steps:
            alive[step].append(place)
        top = max(top, offset + room)
    return top
