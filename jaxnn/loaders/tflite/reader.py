"""A TFLite flatbuffer to a graph and its weights."""

import math
from dataclasses import replace
from functools import cache
from typing import Any

import jax
import numpy as np
import tflite

from jaxnn.core import Graph, NetWeights, Node, Source, Tensor, unique_keys
from jaxnn.errors import Error, Limit, quoted
from jaxnn.loaders.tflite import archives, metadata, schema, tensors
from jaxnn.loaders.tflite.origin import ModelOrigin, OperatorOrigin, Signature
from jaxnn.loaders.tflite.schema import children, vector
from jaxnn.loaders.tflite.tensors import OBJECT_COST
from jaxnn.ops.tflite import OPERATORS, Operator

_UNPACKERS = ("DENSIFY", "DEQUANTIZE")
_SLACK = 2**20
"""So few numbers may come from a file of any size."""


class Reader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._model = tflite.Model.GetRootAs(data, 0)
        self._buffers = children(self._model, "Buffers")
        self._main = children(self._model, "Subgraphs")[0]
        self._tables = tables = children(self._main, "Tensors", Limit.BLOBS)
        self._spent = 0
        for table in self._tables:  # All of them, before any is unpacked.
            self._spend(tensors.cost(table, self._buffer(table.Buffer())))
        self._keys = unique_keys(table.Name() or b"tensor" for table in self._tables)
        self._declared = cache(lambda index: tensors.declared(tables[index]))
        self._known: dict[int, tuple[Tensor, np.ndarray | None]] = {}

    def read(self, empty: Graph) -> tuple[Graph, NetWeights]:
        operators = children(self._main, "Operators", Limit.LAYERS)
        codes = children(self._model, "OperatorCodes")
        named = [self._kind(code) for code in codes]
        kinds = [named[operator.OpcodeIndex()] for operator in operators]
        if unknown := [k for k in dict.fromkeys(kinds) if k not in OPERATORS and k != "DENSIFY"]:
            raise Error(f"has operators that jaxnn does not run: {quoted(unknown, len(unknown))}")
        inputs, outputs = (self._indices(self._main, side) for side in ("Inputs", "Outputs"))
        available, nodes, stored = set(inputs), [], {}
        if len(available) < len(inputs):
            raise Error("is damaged: it lists an input twice")
        for kind, operator in zip(kinds, operators):
            sources, targets = (self._indices(operator, side) for side in ("Inputs", "Outputs"))
            if (
                kind in _UNPACKERS
                and targets[0] not in outputs
                and self._unpack(kind, sources, targets)
            ):
                continue
            node = self._node(
                kind, operator, codes[operator.OpcodeIndex()].Version(), sources, targets
            )
            computed = [i for i in sources if i >= 0 and self._tensor(i).source is Source.COMPUTED]
            if not available.issuperset(computed) or not available.isdisjoint(targets):
                raise Error(f"is damaged: {node} is out of order")
            available.update(targets)
            nodes.append(replace(node, inputs=self._names(computed)))
            assert isinstance(node.op, Operator)
            if own := {
                w.name: (*self._known[sources[i]], w.order)
                for i, w in zip(node.op.stored, node.op.weights())
            }:
                self._spend(sum(math.prod(tensor.shape) for tensor, _, _ in own.values()))
                stored[node.name] = own
        if not outputs or not available.issuperset(outputs):
            raise Error("has an output that nothing computes")
        origin, others = self._origin()
        graph = replace(
            empty,
            nodes=tuple(nodes),
            inputs=self._names(inputs),
            outputs=self._names(outputs),
            input_shapes=tuple(self._tensor(index).shape for index in inputs),
            other_signatures=others,
            metadata=metadata.understood(origin, self._tensor(inputs[0]) if inputs else None),
            origin=origin,
        )
        # Only now is it known that the copies of shared tensors stay within the limits.
        return graph, {
            layer: {name: _real(*each) for name, each in own.items()}
            for layer, own in stored.items()
        }

    def _indices(self, table: Any, field: str) -> list[int]:
        indices = vector(table, field)
        self._spend(OBJECT_COST * len(indices))
        if (
            (indices < -(field == "Inputs" and table is not self._main))
            | (indices >= len(self._tables))
        ).any():
            raise Error("is damaged: it names a tensor that it lacks")
        return indices.tolist()

    def _names(self, indices: list[int]) -> tuple[str, ...]:
        return tuple(self._keys[index] for index in indices)

    def _spend(self, elements: int) -> None:
        """Sparse tensors, and tables that point to the same bytes, unpack to more than the file."""
        self._spent += elements
        Limit.UNPACKED.check(self._spent)
        Limit.EXPANSION.check((self._spent - _SLACK) // len(self._data))

    def _buffer(self, index: int) -> np.ndarray:
        buffer = self._buffers[index]
        if buffer.Offset() > 1:  # Large models keep their weights after the flatbuffer.
            return np.frombuffer(self._data, np.uint8, buffer.Size(), buffer.Offset())
        return vector(buffer, "Data")

    def _tensor(self, index: int) -> Tensor:
        if index not in self._known:
            table = self._tables[index]
            try:
                tensor, data = self._declared(index), self._buffer(table.Buffer())
                self._known[index] = tensor, None
                if tensor.source is Source.COMPUTED and (
                    data.size or table.Sparsity() or 0 in tensor.shape
                ):
                    self._known[index] = tensors.stored(tensor, table, data)
            except Error as error:
                raise Error(f"tensor {self._keys[index]!r} {error}") from None
        return self._known[index][0]

    def _unpack(self, kind: str, sources: list[int], targets: list[int]) -> bool:
        """Folds an operator that only unpacks stored weights into them, and says if it could."""
        tensor, values = self._tensor(sources[0]), self._known[sources[0]][1]
        if values is None and kind == "DENSIFY":
            raise Error("is damaged: it densifies a tensor that is not stored")
        if values is not None:
            unpacked = replace(tensor, dequantized=tensor.dequantized or kind == "DEQUANTIZE")
            self._known[targets[0]] = unpacked, values
        return values is not None

    def _node(
        self, kind: str, table: Any, version: int, sources: list[int], targets: list[int]
    ) -> Node:
        declaration = OPERATORS[kind]

        def typed(index: int, role: str = "") -> Tensor:
            tensor = self._tensor(index)
            if tensor.bits > 16 and not role.endswith("bias"):  # Indices can carry stray scales.
                return replace(tensor, scales=(), zero_points=())
            return tensor

        options_type, options = schema.read_options(table)
        custom = vector(table, "CustomOptions").tobytes()
        texts = (value for value in options.values() if isinstance(value, bytes))
        self._spend(OBJECT_COST * len(custom) + sum(map(len, texts)))
        settings = options | (declaration.parse_custom_options(custom) if custom else {})
        op = declaration(
            operands=tuple(
                None if i < 0 else typed(i, declaration.trained.get(n, ""))
                for n, i in enumerate(sources)
            ),
            results=tuple(map(typed, targets)),
            intermediates=tuple(map(self._declared, self._indices(table, "Intermediates"))),
            num_outputs=len(targets),
            **{name: settings[name] for name in declaration.options() if name in settings},
        )
        origin = OperatorOrigin(version, options_type, tuple(options.items()), custom)
        node = Node(self._keys[targets[0]], op, (), self._names(targets), origin)
        try:
            op.check()
        except Error as error:
            raise Error(f"{node} {error}") from None
        return node

    def _kind(self, code: Any) -> str:
        number = schema.operator_number(code)
        if number == schema.CUSTOM:
            return self._text(code.CustomCode()).decode(errors="backslashreplace") or "CUSTOM"
        return schema.names(tflite.BuiltinOperator).get(number, f"builtin {number}")

    def _text(self, text: bytes | None) -> bytes:
        self._spend(OBJECT_COST * (1 + len(text or b"")))
        return text or b""

    def _origin(self) -> tuple[ModelOrigin, tuple[str, ...]]:
        signatures, others = [], []
        for table in children(self._model, "SignatureDefs"):
            if table.SubgraphIndex() == 0:
                # Saving lists every input and output in each.
                self._spend(OBJECT_COST * (self._main.InputsLength() + self._main.OutputsLength()))
                entries = children(table, "Inputs") + children(table, "Outputs")
                aliases = tuple(
                    (self._keys[entry.TensorIndex()], self._text(entry.Name())) for entry in entries
                )
                signatures.append(Signature(self._text(table.SignatureKey()), aliases))
            else:
                others.append(self._text(table.SignatureKey()).decode(errors="backslashreplace"))
        buffers = [
            (self._text(entry.Name()), self._buffer(entry.Buffer()))
            for entry in children(self._model, "Metadata")
        ]
        self._spend(OBJECT_COST * sum(buffer.size for _, buffer in buffers))
        return ModelOrigin(
            self._model.Description() or b"",
            self._main.Name() or b"",
            tuple(signatures),
            tuple((name, buffer.tobytes()) for name, buffer in buffers),
            tuple(archives.appended_to(self._data).items()),
        ), tuple(others)


def _real(tensor: Tensor, values: Any, order: tuple[int, ...]) -> jax.Array:
    real = tensor.real(values - tensor.zero_point) if tensor.quantized else values
    return jax.device_put(np.array(real.transpose(order), np.float32, order="C"))
