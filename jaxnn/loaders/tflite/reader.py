"""A TFLite flatbuffer to a graph and its weights. Other entry points become its siblings."""

from dataclasses import replace
from typing import Any

import jax

from jaxnn.core import Graph, NetWeights, Signature, Tensor, map_nodes, ties
from jaxnn.errors import Error, Limit, require
from jaxnn.loaders.tflite import archives, metadata, sharing
from jaxnn.loaders.tflite.contents import Contents
from jaxnn.loaders.tflite.origin import ModelOrigin, of
from jaxnn.loaders.tflite.schema import children
from jaxnn.loaders.tflite.sharing import Uses
from jaxnn.loaders.tflite.subgraph import Handles, Subgraph, SubgraphReader
from jaxnn.loaders.tflite.tensors import OBJECT_COST
from jaxnn.ops.tflite.control_flow import Calling


class Reader:
    def __init__(self, data: bytes) -> None:
        self._contents = Contents(data)
        self._read: dict[tuple[int, Handles], tuple[Subgraph, list[str]]] = {}
        self._open: list[int] = []
        self._called: set[int] = set()
        self._variables: dict[str, Tensor] = {}

    def read(self, empty: Graph) -> tuple[Graph, NetWeights]:
        signatures, count = self._signatures(), len(self._contents.subgraphs)
        for index in range(count):
            if index not in self._called:
                self._subgraph(empty, index)
        origin, entries, uses = self.origin(), [], Uses()
        for index in (i for i in range(count) if not i or i in signatures or i not in self._called):
            (graph, own, _), keys = self._subgraph(empty, index), self._read[index, ()][1]
            named = tuple(self._signature(*each, keys) for each in signatures.get(index, ()))
            require(graph.outputs or index, "has an output that nothing computes")
            prefix = f"{index}::" if index else ""
            for node in (node for node in graph.nodes if node.name in own):
                for spec in node.op.weights():
                    use = own[node.name][spec.name]
                    uses[prefix + node.name, spec.name] = (
                        use._replace(scope=(prefix, *use.scope)),
                        spec,
                    )
            graph = _prefixed(graph, prefix) if prefix else graph
            shared = {name: getattr(origin, name) for name in ("description", "metadata", "files")}
            own_origin = replace(of(graph), **shared, inputs=graph.inputs, outputs=graph.outputs)
            entries.append(replace(graph, signatures=named, origin=own_origin))
        Limit.LAYERS.check(sum(len(entry.nodes) for entry in entries))
        first, *others = entries
        found = metadata.understood(origin, first.tensor(first.inputs[0]) if first.inputs else None)
        graph = replace(first, metadata=found, siblings=tuple(others), ties=sharing.ties(uses))
        # Only now is it known that the copies of shared tensors stay within the limits.
        return graph, _weights(graph, uses)

    def outline(self, empty: Graph, index: int) -> tuple[Graph, dict[str, int]]:
        """One subgraph without its weights, and the index of each of its tensors."""
        graph = self._subgraph(empty, index).graph
        return graph, {name: i for i, name in enumerate(self._read[index, ()][1])}

    def _subgraph(self, empty: Graph, index: int, handles: Handles = ()) -> Subgraph:
        def called(inner: int, handles: Handles) -> Subgraph:
            self._called.add(inner)
            return self._subgraph(empty, inner, handles)

        require(
            0 <= index < len(self._contents.subgraphs),
            "is damaged: it names a subgraph that it lacks",
        )
        if index in self._open:
            raise Error(f"has a subgraph, number {index}, that calls itself")
        if (index, handles) not in self._read:
            Limit.NESTING.check(len(self._open))
            self._open.append(index)
            reader = SubgraphReader(self._contents, index, called, self._variables)
            self._read[index, handles] = reader.read(empty, handles), reader.tensors.keys
            self._open.pop()
        subgraph = self._read[index, handles][0]
        nested = (node.op.depth for node in subgraph.graph.nodes if isinstance(node.op, Calling))
        Limit.NESTING.check(len(self._open) + max(nested, default=0))
        return subgraph

    def _signatures(self) -> dict[int, list[tuple[int, Any]]]:
        found: dict[int, list[tuple[int, Any]]] = {}
        require(self._contents.subgraphs, "is damaged: it has no subgraph")
        for position, table in enumerate(children(self._contents.model, "SignatureDefs")):
            subgraph = self._contents.subgraphs[table.SubgraphIndex()]
            # Saving lists every input and output in each.
            ends = map(self._contents.length, (subgraph.inputs, subgraph.outputs))
            self._contents.spend(OBJECT_COST * sum(ends))
            found.setdefault(table.SubgraphIndex(), []).append((position, table))
        return found

    def _signature(self, position: int, table: Any, keys: list[str]) -> Signature:
        name = self._contents.name
        sides = (
            tuple(
                (name(entry.Name()), keys[entry.TensorIndex()]) for entry in children(table, side)
            )
            for side in ("Inputs", "Outputs")
        )
        return Signature(name(table.SignatureKey()), position, *sides)

    def origin(self) -> ModelOrigin:
        contents = self._contents
        buffers = [
            (contents.text(entry.Name()), contents.buffer(entry.Buffer()))
            for entry in children(contents.model, "Metadata")
        ]
        contents.spend(OBJECT_COST * sum(buffer.size for _, buffer in buffers))
        return ModelOrigin(
            contents.model.Description() or b"",
            b"",
            tuple((name, buffer.tobytes()) for name, buffer in buffers),
            tuple(archives.appended_to(contents.data).items()),
        )


def _prefixed(graph: Graph, prefix: str) -> Graph:
    return map_nodes(graph, lambda node: replace(node, name=prefix + node.name))


def _weights(graph: Graph, uses: Uses) -> NetWeights:
    owners, weights = ties.owners(graph), dict[str, Any]()
    own = {key: use.stored.real(x.order) for key, (use, x) in uses.items() if key not in owners}
    arrays = dict(zip(own, jax.device_put(list(own.values()))))
    for key, (_, spec) in uses.items():
        x = (
            ties.rearranged(arrays[tie.owner], tie.spec, spec)
            if (tie := owners.get(key))
            else arrays[key]
        )
        weights.setdefault(key[0], {})[key[1]] = x
    return weights
