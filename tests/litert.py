"""LiteRT as the reference, and small TFLite models written with its own classes."""

from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tests.oracle import assert_close


def open_litert(data, resolver=OpResolverType.BUILTIN_REF, shapes=()):
    """Sizes that the file leaves free are set to those of `shapes`."""
    interpreter = Interpreter(model_content=data, experimental_op_resolver_type=resolver)
    for details, shape in zip(interpreter.get_input_details(), shapes):
        if -1 in details["shape_signature"]:
            interpreter.resize_tensor_input(details["index"], shape, strict=True)
    interpreter.allocate_tensors()
    return interpreter


def invoke(interpreter, inputs):
    for details, x in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(details["index"], np.asarray(x, details["dtype"]))
    interpreter.invoke()
    return [
        interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()
    ]


def run_litert(data, inputs, resolver=OpResolverType.BUILTIN_REF):
    return invoke(open_litert(data, resolver, map(np.shape, inputs)), inputs)


def stream_litert(data, *frames):
    """Each output, stacked over calls of one interpreter. Each input has a leading axis of time."""
    interpreter = open_litert(data)
    return [np.stack(ys) for ys in zip(*(invoke(interpreter, xs) for xs in zip(*frames)))]


def assert_same_outputs(actual, expected):
    """Integers exactly and in their type, bar int32 for int64. Floats within 1e-4."""
    for ours, theirs in zip(
        actual if isinstance(actual, tuple) else [actual], expected, strict=True
    ):
        if theirs.dtype == np.complex64:
            assert_close(np.asarray(ours).view(np.float32), theirs.view(np.float32))
        elif theirs.dtype == np.float32:
            assert_close(ours, theirs)
        else:
            wanted = np.int32(theirs) if theirs.dtype == np.int64 else theirs
            np.testing.assert_array_equal(np.asarray(ours), wanted, strict=True)


def unpacked(data):
    return schema.ModelT.InitFromPackedBuf(data, 0)


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


@dataclass(eq=False)
class T:
    """A tensor: an input with its values, a stored one, a state, or an output of some type."""

    values: np.ndarray
    scale: object = None
    zero: object = 0
    axis: int = 0
    stored: bool = False
    state: bool = False
    type: str = ""
    """In place of that of its values, such as "INT4" or "RESOURCE"."""
    block: int = 0


def const(values, dtype=np.int32):
    return T(np.array(values, dtype), stored=True)


class Model:
    def __init__(self, file=None):
        """Given another model, it is a further subgraph of that one's file."""
        self.graph = schema.SubGraphT(tensors=[], operators=[], inputs=[], outputs=[])
        self.model = file.model if file else schema.ModelT(3, [], [], buffers=[schema.BufferT()])
        self.number, self.buffers = len(self.model.subgraphs), file.buffers if file else {}
        self.model.subgraphs.append(self.graph)
        self.indices, self.feeds = {None: -1}, []

    def ends(self, inputs=None, outputs=None):
        if inputs is not None:
            self.graph.inputs, self.feeds = (
                [self.index(t, True) for t in inputs],
                [t.values for t in inputs],
            )
        if outputs is not None:
            self.graph.outputs = [self.index(t, True) for t in outputs]
        return self

    def signature(self, name, inputs, outputs):
        sides = (
            [schema.TensorMapT(n, self.index(t)) for n, t in side.items()]
            for side in (inputs, outputs)
        )
        self.model.signatureDefs = [
            *(self.model.signatureDefs or []),
            schema.SignatureDefT(*sides, name, self.number),
        ]
        return self

    def index(self, t, produced=False):
        if t not in self.indices:
            self.indices[t] = index = len(self.graph.tensors)
            kind = getattr(schema.TensorType, t.type or t.values.dtype.name.upper())
            tensor = schema.TensorT(
                list(t.values.shape), kind, name=f"t{index}", isVariable=t.state
            )
            self.graph.tensors.append(tensor)
            if t.block:
                details = schema.BlockwiseQuantizationT(
                    self.index(const(t.scale, np.float16)), -1, t.block
                )
                tensor.quantization = schema.QuantizationParametersT(detailsType=2, details=details)
            elif t.scale is not None:
                scales = np.ravel(t.scale).tolist()
                tensor.quantization = schema.QuantizationParametersT(
                    scale=scales, zeroPoint=[t.zero] * len(scales), quantizedDimension=t.axis
                )
            if t.stored:
                tensor.buffer = self.buffers.setdefault(t, len(self.model.buffers))
                data = np.frombuffer(t.values.tobytes(), np.uint8)
                if t.type == "INT4":
                    halves = np.pad(data, (0, len(data) % 2)) & 15
                    data = halves[::2] | halves[1::2] << 4
                self.model.buffers.append(schema.BufferT(data))
            elif not produced and not t.state:
                self.graph.inputs.append(index)
                self.feeds.append(t.values)
        return self.indices[t]

    def add(self, kind, inputs, outputs, options=None, intermediates=(), **fields):
        """`options` names their table, or is the bytes of a custom operator's."""
        number = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
        custom = kind if number == schema.BuiltinOperator.CUSTOM else None
        version = 2 if kind == "BROADCAST_TO" else 1
        self.model.operatorCodes.append(
            schema.OperatorCodeT(min(number, 127), custom, version, number)
        )
        operator = schema.OperatorT(
            len(self.model.operatorCodes) - 1, [self.index(t) for t in inputs]
        )
        operator.outputs = self.graph.outputs = [self.index(t, produced=True) for t in outputs]
        operator.intermediates = [self.index(t, produced=True) for t in intermediates] or None
        if isinstance(options, str) and hasattr(schema.BuiltinOptions2, f"{options}Options"):
            operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, f"{options}Options")
            operator.builtinOptions2 = getattr(schema, f"{options}OptionsT")(**fields)
        elif isinstance(options, str):
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")(**fields)
        elif options:
            operator.customOptions = list(options)
        self.graph.operators.append(operator)
        return self

    def write(self, path):
        path.write_bytes(packed(self.model))
        return path
