"""TFLite models as ncnn files: what tracing must not lose."""

import numpy as np
import pytest

import jaxnn
from tests.convert.exports import exported, kinds
from tests.formats.test_exports import UNIT, out, run_resized
from tests.litert import Model, T, const, run_litert
from tests.oracle import assert_close, assert_converts, normal, run_ncnn

pytestmark = pytest.mark.usefixtures("_quick_compiles")


def converted(model, folder):
    """The types of its layers, after checking that ncnn gives LiteRT's results."""
    net = jaxnn.load(path := model.write(folder / "a.tflite"))
    expected = run_litert(path.read_bytes(), model.feeds)
    for ours, theirs in zip(
        net(dict(zip(net.inputs, model.feeds))).values(), expected, strict=True
    ):
        assert_close(ours, theirs)
    jaxnn.save(net, folder / "b.param")
    assert_converts(net, folder / "b.param", model.feeds)
    return kinds(jaxnn.load(folder / "b.param"))


def kernel(size):
    return [T(normal(3, size, size, 3) / 9, stored=True), T(normal(3), stored=True)]


@pytest.mark.parametrize("padding", [0, 1], ids=["same", "valid"])
@pytest.mark.parametrize("blocks", [(2, 2), (3, 2), (1, 4)])
def test_a_convolution_on_interleaved_grids_is_a_dilated_one(blocks, padding, tmp_path):
    x, grids, y = T(normal(1, 10, 14, 3)), out(4, 1, 1, 3), out(4, 1, 1, 3)
    model = Model().add("SPACE_TO_BATCH_ND", [x, const(blocks), const([[1, 1], [2, 0]])], [grids])
    options = {"padding": padding, "fusedActivationFunction": 3, **UNIT}
    model.add("CONV_2D", [grids, *kernel(3)], [y], "Conv2D", **options)
    model.add("BATCH_TO_SPACE_ND", [y, const(blocks), const([[0, 1], [0, 0]])], [out(1, 1, 1, 3)])
    assert converted(model, tmp_path) == ["Convolution", "Crop"]


@pytest.mark.parametrize("time_major", [False, True])
def test_an_lstm_stays_one_layer(time_major, tmp_path):
    def gates(*shape):
        return [T(normal(*shape, seed=gate), stored=True) for gate in range(4)]

    x = T(normal(9, 1, 4) if time_major else normal(1, 9, 4))
    states = [T(np.zeros((1, 3), np.float32), state=True) for _ in range(2)]
    operands = [x, *gates(3, 4), *gates(3, 3), *[None] * 3, *gates(3), None, None, *states]
    options = {"cellClip": 10.0, "fusedActivationFunction": 4, "timeMajor": time_major}
    kind, y = "UNIDIRECTIONAL_SEQUENCE_LSTM", out(*x.values.shape[:2], 3)
    model = Model().add(kind, operands, [y], "UnidirectionalSequenceLSTM", **options)
    assert [k for k in converted(model, tmp_path) if k not in ("Squeeze", "ExpandDims")] == ["LSTM"]


@pytest.mark.parametrize(("stride", "size"), [(2, 3), (2, 2), (5, 5)])
@pytest.mark.parametrize("padding", [0, 1], ids=["same", "valid"])
def test_a_free_size_stays_free_through_strides_and_a_resize(stride, size, padding, tmp_path):
    y, options = out(1, 1, 1, 3), {"padding": padding, "strideW": stride, "strideH": stride}
    model = Model().add("CONV_2D", [out(1, 1, 1, 3), *kernel(size)], [y], "Conv2D", **options)
    resize = {"halfPixelCenters": True}
    model.add(
        "RESIZE_BILINEAR", [y, const([128, 64])], [out(1, 1, 1, 3)], "ResizeBilinear", **resize
    )
    for tensor in model.graph.tensors:
        tensor.shapeSignature = None if tensor.buffer else [1, -1, -1, 3]
    jaxnn.save(net := jaxnn.load(path := model.write(tmp_path / "a.tflite")), tmp_path / "b.param")
    assert jaxnn.load(tmp_path / "b.param").input_shapes == (None,)
    for x in normal(1, 20, 21, 3), normal(1, 17, 34, 3):
        (y,) = run_ncnn(tmp_path / "b.param", {"t0": x[0].transpose(2, 0, 1)}, net.outputs)
        assert_close(y.transpose(1, 2, 0), run_resized(path, x)[0])


def test_the_parts_of_a_split_come_from_one_layer(tmp_path):
    parts = [out(1, 2, 2, n) for n in (1, 3, 2)]
    model = Model().add(
        "SPLIT_V", [T(normal(1, 2, 2, 6)), const([1, 3, 2]), const(3)], parts, "SplitV", numSplits=3
    )
    assert converted(model, tmp_path) == ["Slice"]


def test_an_output_that_a_layer_also_reads_is_listed_in_its_place(tmp_path):
    def function(x):
        return (y := x * x), y + x

    exported(function, tmp_path, normal(4), format="ncnn")
