"""The RAM that a graph needs for its blobs, and an order of its layers that needs less."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate, permutations
from typing import NamedTuple

from jaxnn.core import Graph, Memory, Node, Shape, forms

_WINDOW, _BEAM = 64, 16
"""How far ahead of its place a layer can move, and how many orders are followed at once."""


def memory(graph: Graph, shapes: Mapping[str, Shape]) -> Memory:
    """By the plan of the format's runtime if that is known, or else the peak of live blobs."""
    if planned := graph.dialect.memory(graph, shapes):
        return planned
    is_known = all(name in shapes for name in graph.blobs)
    return Memory(_peak(graph, _buffers(graph, shapes)) if is_known else None, "peak of live blobs")


def reordered(graph: Graph, shapes: Mapping[str, Shape]) -> Graph:
    """The same layers in an order that needs less memory, or the graph itself if none is found."""
    if not (before := memory(graph, shapes).bytes) or not (nodes := _search(graph, shapes)):
        return graph
    other = replace(graph, nodes=nodes)
    return other if (memory(other, shapes).bytes or before) < before else graph


class _Buffer(NamedTuple):
    size: int
    users: list[int]
    """The places of the layers that write or read it, with -1 for the caller before and the number
    of layers for the caller after."""


def _buffers(graph: Graph, shapes: Mapping[str, Shape]) -> list[_Buffer]:
    """What follows from no input is a weight, and has none."""

    def new(name: str, users: list[int]) -> _Buffer:
        tensor = graph.tensor(name)
        width = 1 if name in narrow and tensor.is_real else -(-tensor.bits // 8)
        buffers.append(_Buffer(math.prod(shapes.get(name, tensor.shape)) * width, users))
        return buffers[-1]

    def only_hands_on(node: Node) -> bool:
        if isinstance(form := graph.form(node), forms.Convert | forms.Activation):
            return narrow.issuperset((*node.inputs[:1], *node.outputs))
        return isinstance(form, forms.Elementwise) and len(node.outputs) > 1

    buffers, narrow = list[_Buffer](), graph.int8_blobs | _never_floats(graph)
    held = {name: new(name, [-1]) for name in graph.inputs}
    for index, node in enumerate(graph.nodes):
        sources = [held[name] for name in node.inputs if name in held]
        for buffer in sources:
            buffer.users.append(index)
        for name in node.outputs if sources else ():
            held[name] = sources[0] if only_hands_on(node) else new(name, [index])
    for name in held.keys() & graph.outputs:
        held[name].users.append(len(graph.nodes))
    return buffers


def _never_floats(graph: Graph) -> set[str]:
    """A layer between conversions from and to integers runs on those, as in ONNX's QDQ form."""
    converts = {n.name: n for n in graph.nodes if isinstance(graph.form(n), forms.Convert)}
    found = {
        floats
        for node in converts.values()
        for floats, other in permutations((*node.inputs[:1], *node.outputs), 2)
        if other in graph.int8_blobs
    }
    for node in graph.nodes:
        if isinstance(graph.form(node), forms.Activation) and node.outputs[0] in found:
            found.add(node.inputs[0])  # The conversion clamps.
    allowed = found | {name for node in graph.nodes if not node.inputs for name in node.outputs}
    for node in graph.nodes:
        if node.name not in converts and not allowed.issuperset(node.inputs + node.outputs):
            found.difference_update(node.inputs, node.outputs)
    return found.difference(graph.inputs, graph.outputs)


def _peak(graph: Graph, buffers: list[_Buffer]) -> int:
    changes = [0] * (len(graph.nodes) + 3)
    for size, users in buffers:
        changes[users[0] + 1] += size
        changes[users[-1] + 2] -= size
    return max(accumulate(changes))


def _predecessors(graph: Graph) -> Iterator[set[int]]:
    """For each layer, the places of those that must run before it."""
    places = {name: index for index, node in enumerate(graph.nodes) for name in node.outputs}
    # A file may list its inputs and its outputs in the order of their layers.
    ends, last = {*graph.inputs, *graph.outputs}, set[int]()
    for index, node in enumerate(graph.nodes):
        earlier = {places[name] for name in node.inputs if name in places}
        has_state = any(graph.tensor(name).variable for name in (*node.inputs, *node.outputs))
        has_effects = node.op.unsupported or graph.dialect.needs_state(node.op) or not node.outputs
        if has_state or has_effects or not ends.isdisjoint(node.outputs):
            earlier, last = earlier | last, {index}
        yield earlier


class _Order(NamedTuple):
    """The start of an order. Of two that have run the same layers, the lesser is the better."""

    peak: int
    live: int
    last: int
    before: "_Order | None"


def _search(graph: Graph, shapes: Mapping[str, Shape]) -> tuple[Node, ...]:
    """A beam search for a lower peak of live blobs. It gives no layers if it finds none.

    The layers that have run are all those before `start`, and those whose bit is set in `ahead`.
    """
    count, buffers = len(graph.nodes), _buffers(graph, shapes)
    made, used = [0] * count, [list[_Buffer]() for _ in graph.nodes]
    for buffer in buffers:
        for index in set(buffer.users) - {-1, count}:
            made[index] += buffer.size * (index == buffer.users[0])
            used[index].append(buffer)
    floor = max((sum(buffer.size for buffer in each) for each in used), default=0)
    limit, earlier = _peak(graph, buffers), list(_predecessors(graph))

    def moves(start: int, ahead: int, order: _Order) -> Iterator[tuple[tuple[int, int], _Order]]:
        def has_run(index: int, bits: int = ahead) -> bool:
            return index < start or bool(bits >> (index - start) & 1)

        for index in range(start, min(start + _WINDOW, count)):
            live = order.live + made[index]
            if live < limit and not has_run(index) and all(map(has_run, earlier[index])):
                bits = ahead | 1 << (index - start)
                dead = (b for b in used[index] if all(has_run(i, bits) for i in reversed(b.users)))
                left = live - sum(buffer.size for buffer in dead)
                after = _Order(max(order.peak, live), left, index, order)
                done = (~bits & (bits + 1)).bit_length() - 1  # The number of ones at its low end.
                yield (start + done, bits >> done), after

    read = sum(size for size, users in buffers if users[0] < 0 <= users[-1])
    beam = {(0, 0): _Order(floor, read, -1, None)} if floor < limit else {}
    for _ in graph.nodes:
        found = (move for key, order in beam.items() for move in moves(*key, order))
        best: dict[tuple[int, int], _Order] = {}
        for key, order in sorted(found, key=lambda move: move[1][:2]):
            if len(best) < _BEAM:
                best.setdefault(key, order)
        beam = best
    nodes, end = [], next(iter(beam.values()), None)
    while end and end.before:
        nodes.append(graph.nodes[end.last])
        end = end.before
    return tuple(reversed(nodes))
