"""A graph of TFLite operators and its weights to a flatbuffer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tflite
from flatbuffers import Builder

from jaxnn.core import Graph, NetWeights, Node, Shape, Source, Tensor, Weights
from jaxnn.errors import Error, Limit
from jaxnn.loaders.rounding import RoundingWatch
from jaxnn.loaders.tflite import metadata, schema
from jaxnn.loaders.tflite.origin import NEW_MODEL, ModelOrigin, OperatorOrigin, new_operator
from jaxnn.loaders.tflite.schema import Table

_STORAGES = {"fp32": "float32", "fp16": "float16"}
_HIGHEST_OLD_CODE = 127


class Writer:
    def __init__(self, graph: Graph, shapes: Mapping[str, Shape], storage: str | None) -> None:
        if storage is not None and storage not in _STORAGES:
            raise Error(f"TFLite stores floats as 'fp32' or 'fp16', not {storage!r}")
        self._graph, self._shapes, self._storage = graph, shapes, storage
        self._tensors: list[Table] = []
        self._operators: list[Table] = []
        self._buffers = [Table("Buffer", {})]
        self._codes: dict[tuple[str, int], int] = {}
        self._blobs: dict[str, int] = {}
        self._watch = RoundingWatch()

    def serialize(self, weights: NetWeights) -> bytes:
        graph = self._graph
        origin = graph.origin if isinstance(graph.origin, ModelOrigin) else NEW_MODEL
        inputs = tuple(map(self._blob, graph.inputs))
        for node in graph.nodes:
            self._node(node, weights.get(node.name, {}))
        main = {
            "name": origin.name,
            "inputs": inputs,
            "outputs": tuple(map(self._blob, graph.outputs)),
        }
        entries = [
            Table("Metadata", {"name": n, "buffer": self._buffer(data)})
            for n, data in metadata.entries(origin, graph).items()
        ]
        model = {
            "version": 3,
            "description": origin.description,
            "operator_codes": [_code(*code) for code in self._codes],
            "subgraphs": [
                Table("SubGraph", main | {"tensors": self._tensors, "operators": self._operators})
            ],
            "buffers": self._buffers,
            "metadata": entries,
            "signature_defs": [self._signature(s.key, dict(s.aliases)) for s in origin.signatures],
        }
        builder = Builder(2**20)
        builder.Finish(Table("Model", model).write(builder), b"TFL3")
        self._watch.warn()
        classes = max(self._shapes.get(graph.outputs[0], ()), default=0)
        return metadata.with_files(bytes(builder.Output()), origin, graph.labels or None, classes)

    def _signature(self, key: bytes, aliases: Mapping[str, bytes]) -> Table:
        def entries(names: Sequence[str]) -> list[Table]:
            fields = (
                {"name": aliases.get(n, n.encode()), "tensor_index": self._blob(n)} for n in names
            )
            return [Table("TensorMap", each) for each in fields]

        sides = {"inputs": entries(self._graph.inputs), "outputs": entries(self._graph.outputs)}
        return Table("SignatureDef", {"signature_key": key, **sides})

    def _buffer(self, data: bytes) -> int:
        self._buffers.append(Table("Buffer", {"data": np.frombuffer(data, np.uint8)}))
        return len(self._buffers) - 1

    def _tensor(self, tensor: Tensor, data: bytes | None = None) -> int:
        Limit.CELLS.check(max(math.prod(tensor.shape), *tensor.shape, 0))
        quantization = {
            "scale": np.array(tensor.scales, np.float32),
            "zero_point": np.array(tensor.zero_points, np.int64),
            "quantized_dimension": tensor.axis,
        }
        signature = tuple(-1 if n < 0 else size for n, size in zip(tensor.signature, tensor.shape))
        fields = {
            "name": tensor.name,
            "shape": tensor.shape,
            "shape_signature": signature
            if -1 in signature and len(signature) == len(tensor.shape)
            else None,
            "type": schema.TYPE_NUMBERS[tensor.dtype],
            "buffer": 0 if data is None else self._buffer(data),
            "is_variable": tensor.source is Source.STATE,
            "quantization": Table("QuantizationParameters", quantization)
            if tensor.quantized
            else None,
        }
        self._tensors.append(Table("Tensor", fields))
        return len(self._tensors) - 1

    def _blob(self, name: str) -> int:
        if name not in self._blobs:
            tensor = self._graph.tensor(name)
            if not self._graph.origin or name not in self._graph.tensors:
                tensor = replace(tensor, name=name.encode())
            self._blobs[name] = self._tensor(
                replace(tensor, shape=self._shapes.get(name, tensor.shape))
            )
        return self._blobs[name]

    def _weight(self, layer: str, tensor: Tensor, values: np.ndarray) -> int:
        if tensor.quantized:
            stored = (
                tensor.values + tensor.bias_change(values)
                if tensor.bits > 16
                else tensor.quantize(values)
            )
        else:
            dtype = (
                _STORAGES.get(self._storage or "", tensor.dtype)
                if values.size > 1
                else tensor.dtype
            )
            tensor = replace(tensor, dtype=dtype, dequantized=dtype == "float16")
            with np.errstate(over="ignore"):
                stored = values.astype(dtype)
            self._watch.see(
                layer, values.ravel(), stored.ravel(), tensor.sample if dtype == "float16" else b""
            )
        index = self._tensor(tensor, np.asarray(stored, tensor.dtype).tobytes())
        if not tensor.dequantized:
            return index
        unpacked = self._tensor(Tensor(tensor.shape, name=tensor.name + b"_dequantize"))
        self._operator(
            "DEQUANTIZE", 2 + (tensor.dtype == "float16"), inputs=(index,), outputs=(unpacked,)
        )
        return unpacked

    def _operator(self, kind: str, version: int, **fields: Any) -> None:
        code = self._codes.setdefault((kind, version), len(self._codes))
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
            elif tensor.source is Source.COMPUTED:
                inputs.append(self._blob(next(pending)))
            else:
                inputs.append(
                    self._tensor(tensor, tensor.data if tensor.source is Source.STORED else None)
                )
        options = {
            name: getattr(op, name) if name in op.options() else x for name, x in origin.options
        }
        if "quantized_bias_type" in options and not op.is_integer:
            options["quantized_bias_type"] = 0
        stored = op.parse_custom_options(custom) if (custom := origin.custom_options) else {}
        if any(getattr(op, name) != value for name, value in stored.items()):
            custom = op.custom_options()
        table = Table(schema.names(tflite.BuiltinOptions)[origin.options_type], options)
        self._operator(
            op.kind,
            origin.version,
            inputs=tuple(inputs),
            outputs=tuple(map(self._blob, node.outputs)),
            intermediates=tuple(map(self._tensor, op.intermediates)) or None,
            builtin_options_type=origin.options_type,
            builtin_options=table if origin.options_type else None,
            custom_options=np.frombuffer(custom, np.uint8) if custom else None,
        )


def _code(kind: str, version: int) -> Table:
    number = getattr(tflite.BuiltinOperator, kind, schema.CUSTOM)
    fields = {
        "builtin_code": number,
        "deprecated_builtin_code": min(number, _HIGHEST_OLD_CODE),
        "custom_code": kind.encode() if number == schema.CUSTOM else None,
        "version": version,
    }
    return Table("OperatorCode", fields)
