"""The operators of one subgraph to a graph."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

from jaxnn.core import Graph, Names, Node, Source, Tensor
from jaxnn.errors import Error, Limit, require
from jaxnn.loaders.tflite import versions
from jaxnn.loaders.tflite.contents import Contents, Options
from jaxnn.loaders.tflite.origin import ModelOrigin, OperatorOrigin
from jaxnn.loaders.tflite.rows import OperatorRow
from jaxnn.loaders.tflite.schema import Vector
from jaxnn.loaders.tflite.subgraph_tensors import Stored, SubgraphTensors
from jaxnn.loaders.tflite.variables import Variables
from jaxnn.ops.tflite import OPERATORS, Operator, custom
from jaxnn.ops.tflite.control_flow import Calling, Literal, subgraph_options

_UNPACKERS = ("DENSIFY", "DEQUANTIZE")
Handles = tuple[str | None, ...]
"""For each input of a subgraph that is a handle, the name of its variable."""


class Use(NamedTuple):
    """A place where a stored weight is read."""

    stored: Stored
    kind: str
    scope: tuple[str, ...] = ()
    """The calls that lead to its subgraph."""


class Subgraph(NamedTuple):
    graph: Graph
    uses: dict[str, dict[str, Use]]
    """By layer, and then by the name of the weight."""
    size: int
    """Its number of operators, with those of every call that it makes."""


class SubgraphReader:
    """Reads a subgraph, and through `called` those that it calls.

    In any but a file's first subgraph, an operator that jaxnn refuses is only kept from running.
    """

    def __init__(
        self,
        contents: Contents,
        index: int,
        called: Callable[[int, Handles], Subgraph],
        types: dict[str, Tensor],
    ) -> None:
        self._contents, self._index, self._called = contents, index, called
        self._row, self.tensors = contents.subgraphs[index], SubgraphTensors(contents, index)
        self._nodes: list[Node] = []
        self._uses: dict[str, dict[str, Use]] = {}
        self._names, self._size = Names(self.tensors.keys), 0
        self._variables = Variables(types, self._names, self._nodes.append)

    def read(self, empty: Graph, handles: Handles = ()) -> Subgraph:
        tensors = self.tensors
        inputs, outputs = tensors.indices(self._row.inputs), tensors.indices(self._row.outputs)
        require(len(available := set(inputs)) == len(inputs), "is damaged: it lists an input twice")
        self._variables.handles |= {n: v for n, v in zip(tensors.names(inputs), handles) if v}
        for row in self._contents.rows(OperatorRow, self._row.operators, Limit.LAYERS):
            kind, version = self._contents.codes[row.opcode_index]
            sources, targets = tensors.indices(row.inputs, -1), tensors.indices(row.outputs)
            if (
                kind in _UNPACKERS
                and targets[0] not in outputs
                and tensors.unpack(kind, sources[0], targets[0])
            ):
                continue
            for index in () if kind in OPERATORS else set(sources) - available - {-1}:
                tensors.mark_scratch(index)
            computed = [i for i in sources if i >= 0 and tensors[i].source is Source.COMPUTED]
            node = self._add(kind, row, version, sources, targets, tensors.names(computed))
            if not available.issuperset(computed) or not available.isdisjoint(targets):
                raise Error(f"is damaged: {node} is out of order")
            available.update(targets)
        for index in (index for index in dict.fromkeys(outputs) if index not in available):
            require(tensors[index].source is Source.STORED, "has an output that nothing computes")
            self._literal(index)
        read = {name for node in self._nodes for name in node.inputs}
        origin = ModelOrigin(b"", self._contents.string(self._row.name), (), (), self._index)
        graph = replace(
            empty,
            nodes=tuple(self._nodes),
            inputs=tensors.names(inputs),
            outputs=tensors.names(outputs),
            input_shapes=tuple(tensors[index].shape for index in inputs),
            input_types=tuple(
                (tensors.keys[i], tensors[i]) for i in inputs if tensors.keys[i] not in read
            ),
            state=self._variables.state,
            origin=replace(origin, tensors=tuple(tensors.keys), layers=len(self._nodes)),
        )
        return Subgraph(graph, self._uses, self._size)

    def _literal(self, index: int) -> None:
        tensor, name = self.tensors[index], self.tensors.keys[index]
        result = replace(tensor, source=Source.COMPUTED, data=b"", sample=b"", symmetric=False)
        self._append(
            Node(name, Literal(operands=(tensor,), results=(result,)), (), (name,)), [index], []
        )

    def _add(
        self,
        kind: str,
        row: OperatorRow,
        version: int,
        sources: Sequence[int],
        targets: Sequence[int],
        inputs: tuple[str, ...],
    ) -> Node:
        tensors, declaration = self.tensors, OPERATORS.get(kind)
        (name, options), data = self._contents.options(row), self._contents.custom_options(row)

        def typed(index: int, position: int = -1) -> Tensor:
            if not (tensor := tensors[index]).scales or tensor.bits <= 16:
                return tensor
            is_bias = not declaration or position in declaration.biases()
            is_bias |= kind == "QUANTIZE" and position < 0  # It may widen to 32 bits.
            # Indices can carry stray scales.
            return tensor if is_bias else replace(tensor, scales=(), zero_points=())

        fields: dict[str, Any] = {
            "operands": tuple(None if i < 0 else typed(i, n) for n, i in enumerate(sources)),
            "results": tuple(map(typed, targets)),
            "intermediates": tuple(map(tensors.declared, tensors.indices(row.intermediates))),
            "num_outputs": len(targets),
        }
        called = self._subgraphs(kind, dict(options), sources)
        if called:
            fields["subgraphs"] = tuple((option, each.graph) for option, each in called)
        node = Node(
            tensors.keys[targets[0]] if targets else self._names.fresh(kind),
            custom.instead(kind, fields, data) or self._declared(kind, fields, options, data),
            inputs,
            tensors.names(targets),
        )
        try:
            node.op.check()  # type: ignore[attr-defined]
        except Error as error:
            if not self._index:
                raise Error(f"{node} {error}") from None
            node = replace(node, op=custom.Opaque(**fields, type_name=kind, reason=f"it {error}"))
        node = self._variables.threaded(node)
        basis = versions.basis(op := cast(Operator, node.op), op.operands)
        origin = OperatorOrigin(version, name, options, data, basis)
        node = Node(node.name, op, node.inputs, node.outputs, origin)
        self._append(node, sources, [each for _, each in called])
        return node

    def _declared(self, kind: str, fields: dict[str, Any], options: Options, data: bytes) -> Any:
        declaration = OPERATORS[kind]
        if "subgraphs" in fields and not issubclass(declaration, Calling):
            raise Error(f"is damaged: {kind} has the options of another operator")
        given = dict(options) | (declaration.parse_custom_options(data) if data else {})
        settings: dict[str, Any] = {
            name: tuple(x.values.tolist()) if isinstance(x, Vector) else x
            for name in declaration.options()
            if (x := given.get(name)) is not None
        }
        return declaration(**fields, **settings)

    def _subgraphs(
        self, kind: str, options: dict[str, Any], sources: Sequence[int]
    ) -> list[tuple[str, Subgraph]]:
        if not (named := subgraph_options(options)):
            return []
        passed = sources[getattr(OPERATORS.get(kind), "skipped", 0) :]
        handles = tuple(self._variables.handles.get(self.tensors.keys[i]) for i in passed)
        return [
            (option, self._called(index, handles if any(handles) else ()))
            for option, x in named.items()
            for index in (x.values.tolist() if isinstance(x, Vector) else [x])
        ]

    def _append(self, node: Node, sources: Sequence[int], called: Sequence[Subgraph]) -> None:
        op: Any = node.op
        own = {name: Use(self.tensors.stored[sources[i]], op.kind) for i, name in op.stored.items()}
        self._size += 1 + sum(each.size for each in called)
        Limit.LAYERS.check(self._size)
        for prefix, each in zip(op.prefixes if called else (), called):
            for layer, uses in each.uses.items():
                for name, use in uses.items():
                    own[f"{prefix}/{layer}/{name}"] = use._replace(
                        scope=(node.name, prefix, *use.scope)
                    )
        if own:
            self._contents.spend(sum(use.stored.values.size for use in own.values()))
            self._uses[node.name] = own
        self._nodes.append(node)
