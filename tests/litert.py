"""LiteRT as the reference, and small TFLite models written with its own classes."""

from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tests.oracle import assert_close


def run_litert(data, inputs, resolver=OpResolverType.BUILTIN_REF):
    interpreter = Interpreter(model_content=data, experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    for details, x in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(details["index"], np.asarray(x, details["dtype"]))
    interpreter.invoke()
    return [
        interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()
    ]


def assert_same_outputs(actual, expected):
    """Integers exactly and in their type, bar int32 for int64. Floats within 1e-4."""
    for ours, theirs in zip(
        actual if isinstance(actual, tuple) else [actual], expected, strict=True
    ):
        if theirs.dtype == np.float32:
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


def const(values, dtype=np.int32):
    return T(np.array(values, dtype), stored=True)


class Model:
    def __init__(self):
        self.graph = schema.SubGraphT(tensors=[], operators=[], inputs=[], outputs=[])
        self.model = schema.ModelT(
            version=3, buffers=[schema.BufferT()], operatorCodes=[], subgraphs=[self.graph]
        )
        self.indices, self.feeds = {None: -1}, []

    def index(self, t, produced=False):
        if t not in self.indices:
            self.indices[t] = index = len(self.graph.tensors)
            kind = getattr(schema.TensorType, t.values.dtype.name.upper())
            tensor = schema.TensorT(
                list(t.values.shape), kind, name=f"t{index}", isVariable=t.state
            )
            if t.scale is not None:
                scales = np.ravel(t.scale).tolist()
                tensor.quantization = schema.QuantizationParametersT(
                    scale=scales, zeroPoint=[t.zero] * len(scales), quantizedDimension=t.axis
                )
            if t.stored:
                tensor.buffer = len(self.model.buffers)
                self.model.buffers.append(
                    schema.BufferT(np.frombuffer(t.values.tobytes(), np.uint8))
                )
            elif not produced and not t.state:
                self.graph.inputs.append(index)
                self.feeds.append(t.values)
            self.graph.tensors.append(tensor)
        return self.indices[t]

    def add(self, kind, inputs, outputs, options=None, intermediates=(), **fields):
        """`options` names their table, or is the bytes of a custom operator's."""
        number = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
        custom = kind if number == schema.BuiltinOperator.CUSTOM else None
        version = 2 if kind == "BROADCAST_TO" else 1
        self.model.operatorCodes.append(
            schema.OperatorCodeT(min(number, 127), custom, version, number)
        )
        operator = schema.OperatorT(len(self.graph.operators), [self.index(t) for t in inputs])
        operator.outputs = self.graph.outputs = [self.index(t, produced=True) for t in outputs]
        operator.intermediates = [self.index(t, produced=True) for t in intermediates] or None
        if isinstance(options, str):
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")(**fields)
        elif options:
            operator.customOptions = list(options)
        self.graph.operators.append(operator)
        return self

    def write(self, path):
        path.write_bytes(packed(self.model))
        return path
