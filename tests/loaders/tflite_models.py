"""Small TFLite models of several operators, or with something besides their graph."""

import io
import zipfile

import flatbuffers
import numpy as np

from tests.litert import Model, T, const, packed, schema, unpacked
from tests.ops.tflite_cases import Draw
from tests.oracle import normal


def classifier(dtype):
    d = Draw("classifier", dtype, 0)
    features, flat, logits = d.y(), d.y(), d.y(30)
    x, probabilities = (
        d.x(1, 4, 4, 3),
        d.y(encoding=None if dtype == "float32" else (1 / 256, -128)),
    )
    window = {"strideW": 2, "strideH": 2}
    model = Model().add("CONV_2D", [x, *d.filter(4, 3, 3, 3)], [features], "Conv2D", **window)
    model.add("RESHAPE", [features, const([1, 16])], [flat])
    model.add("FULLY_CONNECTED", [flat, *d.filter(5, 16)], [logits], "FullyConnected")
    return model.add("SOFTMAX", [logits], [probabilities], "Softmax", beta=1.0)


def with_sparse_kernel():
    sparse, dense = T(normal(3, 2), stored=True), T(normal(2, 6))
    model = Model().add("DENSIFY", [sparse], [dense])
    model.add("FULLY_CONNECTED", [T(normal(1, 6)), dense, None], [T(normal(1))], "FullyConnected")
    rows = schema.DimensionMetadataT(
        1, 0, 1, schema.Int32VectorT([0, 2, 3]), 1, schema.Int32VectorT([0, 2, 1])
    )
    levels = [schema.DimensionMetadataT(0, 2), rows, schema.DimensionMetadataT(0, 2)]
    tensor = model.graph.tensors[0]
    tensor.shape, tensor.sparsity = [2, 6], schema.SparsityParametersT([0, 1, 2], [1], levels)
    return model


def with_labels(data, labels, compression=zipfile.ZIP_STORED):
    """Adds metadata that names a file of labels for the output, and a zip with that file."""
    builder = flatbuffers.Builder()

    def holding(place, child):
        """A table whose one field is a list of one table."""
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(child)
        children = builder.EndVector()
        builder.StartObject(place + 1)
        builder.PrependUOffsetTRelativeSlot(place, children, 0)
        return builder.EndObject()

    name = builder.CreateString("labels.txt")
    builder.StartObject(3)
    builder.PrependUOffsetTRelativeSlot(0, name, 0)
    builder.PrependInt8Slot(2, 2, 0)  # TENSOR_AXIS_LABELS
    builder.Finish(holding(3, holding(3, holding(6, builder.EndObject()))), b"M001")
    model = unpacked(data)
    model.metadata = [schema.MetadataT("TFLITE_METADATA", len(model.buffers))]
    model.buffers.append(schema.BufferT(np.frombuffer(builder.Output(), np.uint8)))
    result = io.BytesIO(packed(model))
    with zipfile.ZipFile(result, "a") as archive:
        archive.writestr(zipfile.ZipInfo("labels.txt"), labels, compression)
    return result.getvalue()
