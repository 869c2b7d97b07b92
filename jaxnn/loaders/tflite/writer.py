"""A graph of TFLite operators and its weights to a flatbuffer."""

import math
import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from flatbuffers import Builder

from jaxnn.core import Graph, NetWeights, Node, Shape, Signature, Source, Tensor, Weights
from jaxnn.core.signatures import current, file_ends
from jaxnn.errors import Error, Limit
from jaxnn.loaders.rounding import Rounding
from jaxnn.loaders.tflite import archives, describing, schema, versions
from jaxnn.loaders.tflite import origin as origins
from jaxnn.loaders.tflite.origin import OperatorOrigin, new_operator, position
from jaxnn.loaders.tflite.schema import Shared, Slots, Table, Vector
from jaxnn.loaders.tflite.tensors import BLOCKWISE, packed
from jaxnn.ops.tflite.control_flow import Calling, Literal
from jaxnn.ops.tflite.variables import Unassigned

_STORAGES = {"fp32": "float32", "fp16": "float16"}
_HIGHEST_OLD_CODE = 127


_OPERATOR_NUMBERS = {name: number for number, name in schema.OPERATOR_NAMES.items()}
_NEW_SIGNATURE = Signature("serving_default", 0)


class Writer:
    """Holds what the subgraphs of a file share. `shapes` gives those of an entry point's blobs."""

    def __init__(self, storage: str | None, shapes: Callable[[Graph], Mapping[str, Shape]]) -> None:
        if storage is not None and storage not in _STORAGES:
            raise Error(f"TFLite stores floats as 'fp32' or 'fp16', not {storage!r}")
        self.storage, self._shapes = storage, shapes
        self.rounding = Rounding(is_asked_for=storage is not None)
        self.has_new_versions = False
        self._buffers: dict[Any, int] = {None: 0}
        self._zero_points: dict[tuple[int, ...], Shared] = {}
        self._codes: dict[tuple[str, int], int] = {}
        self._subgraphs: list[Table | None] = []
        self._called: dict[Hashable, int] = {}

    def serialize(self, graph: Graph, weights: NetWeights) -> bytes:
        entries, signatures = sorted([graph, *graph.siblings], key=position), []
        shapes = list(map(self._shapes, entries))
        self._subgraphs = [None] * len(entries)
        for index, entry in enumerate(entries):
            writer = SubgraphWriter(self, entry, shapes[index])
            self._subgraphs[index] = writer.table(weights)
            for each in entry.signatures if entry.origin else [_NEW_SIGNATURE]:
                signatures.append((each.position, writer.signature(each, index)))
        first = entries[0]
        origin = describing.updated(origins.of(first), first, shapes[0])
        described = dict(origin.metadata)
        # It has the old indices of tensors. Without it, TFLite Micro makes a plan of its own.
        if described.pop(origins.PLAN, None) and any(n.op.unsupported for n in first.nodes):
            raise Error("would lose the plan of memory that the model was compiled with")
        if self.has_new_versions:  # It is only a note, which would now be wrong.
            described.pop(b"min_runtime_version", None)
        listed = [
            Table("Metadata", {"name": n, "buffer": self.buffer(x)}) for n, x in described.items()
        ]
        model = {
            "version": 3,
            "description": origin.description,
            "operator_codes": [_code(*code) for code in self._codes],
            "subgraphs": self._subgraphs,
            "buffers": [
                Table("Buffer", {"data": None if key is None else np.frombuffer(key, np.uint8)})
                for key in self._buffers
            ],
            "metadata": listed,
            "signature_defs": [table for _, table in sorted(signatures, key=lambda pair: pair[0])],
        }
        builder = Builder(2**20)
        builder.Finish(Table("Model", model).write(builder), b"TFL3")
        self.rounding.report()
        data = bytes(builder.Output())
        return archives.append(data, dict(origin.files)) if origin.files else data

    def buffer(self, data: bytes) -> int:
        """Equal bytes are stored once, which is how subgraphs share weights."""
        return self._buffers.setdefault(data, len(self._buffers))

    def zero_points(self, values: tuple[int, ...]) -> Shared:
        """Those of a kernel and of its bias are all zeros, and take 8 bytes for each channel."""
        return self._zero_points.setdefault(values, Shared(np.array(values, np.int64)))

    def code(self, kind: str, version: int) -> int:
        return self._codes.setdefault((kind, version), len(self._codes))

    def called(self, graph: Graph, weights: NetWeights) -> int:
        """The index of a subgraph that an operator calls."""
        key = graph, *(np.asarray(x).tobytes() for x in jax.tree.leaves(weights))
        if key not in self._called:
            index = self._called[key] = len(self._subgraphs)
            self._subgraphs.append(None)
            self._subgraphs[index] = SubgraphWriter(self, graph, {}).table(weights)
        return self._called[key]


class SubgraphWriter:
    def __init__(self, file: Writer, graph: Graph, shapes: Mapping[str, Shape]) -> None:
        self._file, self._graph, self._shapes = file, graph, shapes
        self._tensors: list[Table] = []
        self._operators: list[Table] = []
        self._blobs: dict[str, int] = {}
        self._constants: dict[Tensor, int] = {}

    def table(self, weights: NetWeights) -> Table:
        graph, (inputs, outputs) = self._graph, file_ends(self._graph)
        for name in origins.blobs(graph):
            self._blob(name)
        fields = {"name": origins.of(graph).name, "inputs": tuple(map(self._blob, inputs))}
        for node in graph.nodes:
            if not isinstance(node.op, Unassigned):
                self._node(node, weights.get(node.name, {}))
        fields["outputs"] = tuple(map(self._blob, outputs))
        return Table("SubGraph", fields | {"tensors": self._tensors, "operators": self._operators})

    def signature(self, signature: Signature, index: int) -> Table:
        name, _, *sides = current(self._graph, signature)
        inputs, outputs = (
            [
                Table("TensorMap", {"name": n.encode(), "tensor_index": self._blob(blob)})
                for n, blob in side
            ]
            for side in sides
        )
        fields = {"signature_key": name.encode(), "subgraph_index": index}
        return Table("SignatureDef", fields | {"inputs": inputs, "outputs": outputs})

    def _quantization(self, tensor: Tensor) -> Table | None:
        if not tensor.quantized:
            return None
        if tensor.block_size:
            scales = np.array(tensor.scales, np.float16).reshape(tensor.shape[0], -1)
            held = Tensor(scales.shape, "float16", name=tensor.name + b"_scales")
            details = Slots([self._tensor(held, scales.tobytes()), -1, tensor.block_size])
            return Table("QuantizationParameters", {"details_type": BLOCKWISE, "details": details})
        fields = {
            "scale": np.array(tensor.scales, np.float32),
            "zero_point": self._file.zero_points(tensor.zero_points),
            "quantized_dimension": tensor.axis,
        }
        return Table("QuantizationParameters", fields)

    def _tensor(self, tensor: Tensor, data: bytes | None = None) -> int:
        Limit.CELLS.check(max(math.prod(tensor.shape), *tensor.shape, 0))
        signature = tuple(-1 if n < 0 else size for n, size in zip(tensor.signature, tensor.shape))
        fields = {
            "name": tensor.name,
            "shape": tensor.shape,
            "shape_signature": signature
            if -1 in signature and len(signature) == len(tensor.shape)
            else None,
            "type": schema.TYPE_NUMBERS[tensor.dtype],
            "buffer": 0 if data is None else self._file.buffer(data),
            "is_variable": tensor.source is Source.STATE,
            "quantization": self._quantization(tensor),
        }
        self._tensors.append(Table("Tensor", fields))
        return len(self._tensors) - 1

    def _blob(self, name: str) -> int:
        if name not in self._blobs:
            tensor = self._graph.tensor(name)
            if not (self._graph.origin and tensor.name):
                tensor = replace(tensor, name=name.encode())
            self._blobs[name] = self._tensor(
                replace(tensor, shape=self._shapes.get(name, tensor.shape))
            )
        return self._blobs[name]

    def _constant(self, tensor: Tensor) -> int:
        if tensor not in self._constants:
            data = packed(tensor.values, tensor) if tensor.is_numeric else tensor.data
            self._constants[tensor] = self._tensor(tensor, data)
        return self._constants[tensor]

    def _weight(self, layer: str, tensor: Tensor, values: np.ndarray) -> int:
        if tensor.quantized:
            stored = (
                tensor.values + tensor.bias_change(values)
                if tensor.bits > 16
                else tensor.quantize(values)
            )
        else:
            dtype = (
                _STORAGES.get(self._file.storage or "", tensor.dtype)
                if values.size > 1
                else tensor.dtype
            )
            with np.errstate(over="ignore"):
                stored = values.astype(dtype)
            if not self._file.rounding.allows(layer, values.ravel(), stored.ravel(), tensor.sample):
                dtype, stored = "float32", values
            tensor = replace(tensor, dtype=dtype, dequantized=dtype == "float16")
        index = self._tensor(tensor, packed(stored, tensor))
        if not tensor.dequantized:
            return index
        unpacked = self._tensor(Tensor(tensor.shape, name=tensor.name + b"_dequantize"))
        version = versions.of_dequantizing(tensor)
        self._operator("DEQUANTIZE", version, inputs=(index,), outputs=(unpacked,))
        return unpacked

    def _operator(self, kind: str, version: int, **fields: Any) -> None:
        code = self._file.code(kind, version)
        self._operators.append(Table("Operator", {"opcode_index": code, **fields}))

    def _node(self, node: Node, weights: Weights) -> None:
        op: Any = node.op
        origin = node.origin if isinstance(node.origin, OperatorOrigin) else new_operator(op)
        pending, specs, inputs = iter(node.inputs), dict(zip(op.stored, op.weights())), []
        for index, tensor in enumerate(op.operands):
            if tensor and not (node.origin or tensor.name):
                tensor = replace(tensor, name=f"{node.name}/{op.stored.get(index, index)}".encode())
            if tensor is None:
                inputs.append(-1)
            elif spec := specs.get(index):
                values = np.asarray(weights[spec.name], np.float32).transpose(
                    np.argsort(spec.order)
                )
                inputs.append(self._weight(node.name, tensor, values))
            elif tensor.source is Source.STORED:
                inputs.append(self._constant(tensor))
            elif tensor.source is not Source.COMPUTED:
                inputs.append(self._tensor(tensor))
            elif not tensor.variable:
                inputs.append(self._blob(next(pending)))
        if isinstance(op, Literal):
            self._blobs[node.outputs[0]] = inputs[0]
            return
        if origin.table is None:
            raise Error(f"{node} has options that are too new for jaxnn to write")
        stored = op.parse_custom_options(custom) if (custom := origin.custom_options) else {}
        if any(getattr(op, name) != value for name, value in stored.items()):
            custom = op.custom_options()
        outputs = (name for name, tensor in zip(node.outputs, op.results) if not tensor.variable)
        self._operator(
            op.kind,
            self._version(node, origin),
            inputs=tuple(inputs),
            outputs=tuple(map(self._blob, outputs)),
            intermediates=tuple(map(self._tensor, op.intermediates)) or None,
            custom_options=np.frombuffer(custom, np.uint8) if custom else None,
            **schema.options_fields(origin.table, self._options(op, origin, weights)),
        )

    def _version(self, node: Node, origin: OperatorOrigin) -> int:
        op: Any = node.op
        shapes = (self._shapes.get(name, self._graph.tensor(name).shape) for name in node.inputs)
        operands = [
            replace(t, shape=next(shapes)) if t and t.source is Source.COMPUTED else t
            for t in op.operands
        ]
        if origin.basis == versions.basis(op, op.operands):
            return origin.version
        self._file.has_new_versions = True
        return versions.least(op, operands)

    def _options(self, op: Any, origin: OperatorOrigin, weights: Weights) -> dict[str, Any]:
        options = dict(origin.options)
        changed = {name: getattr(op, name) for name in op.options() if name in options}
        if isinstance(op, Calling):
            indices: dict[str, list[int]] = {}
            for (name, graph), own in zip(op.subgraphs, op.split(weights)):
                indices.setdefault(name, []).append(self._file.called(graph, own))
            changed |= {
                n: x if isinstance(options[n], Vector) else x[0] for n, x in indices.items()
            }
        for name, value in changed.items():
            if isinstance(old := options[name], Vector):
                value = Vector(old.dtype, np.array(value, old.dtype).tobytes())
            options[name] = value
        if "quantized_bias_type" in options and not op.is_integer:
            options["quantized_bias_type"] = 0
        return options


def _code(kind: str, version: int) -> Table:
    unknown = re.fullmatch(r"builtin (\d+)", kind)
    number = int(unknown[1]) if unknown else _OPERATOR_NUMBERS.get(kind, schema.CUSTOM)
    fields = {
        "builtin_code": number,
        "deprecated_builtin_code": min(number, _HIGHEST_OLD_CODE),
        "custom_code": kind.encode() if number == schema.CUSTOM else None,
        "version": version,
    }
    return Table("OperatorCode", fields)
