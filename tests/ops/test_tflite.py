"""Each TFLite operator against LiteRT's reference kernels, and its conversion against ncnn."""

import os
import struct

import jax
import numpy as np
import pytest

import jaxnn
from jaxnn.convert.to_ncnn import CONVERTERS
from jaxnn.ops.tflite import OPERATORS
from tests.litert import Model, OpResolverType, T, assert_same_outputs, run_litert
from tests.ops.tflite_cases import CASES, Draw, draw
from tests.oracle import assert_close, assert_converts, normal

SEEDS = range(int(os.environ.get("JAXNN_ALL_CASES", "0")) * 5 + 1)
MEDIAPIPE = {"Convolution2DTransposeBias", "MaxPoolingWithArgmax2D", "MaxUnpooling2D"}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("kind", "dtype"), CASES)
def test_an_operator_agrees_with_litert_and_is_saved_and_converted(kind, dtype, seed, tmp_path):
    model = draw(kind, dtype, seed)
    path = model.write(tmp_path / "model.tflite")
    net, expected = jaxnn.load(path), run_litert(path.read_bytes(), model.feeds)
    actual = net(*model.feeds)
    assert_same_outputs(actual, expected)
    jaxnn.save(net, path)
    assert_same_outputs(actual, run_litert(path.read_bytes(), model.feeds))
    if dtype == "float32" and kind in CONVERTERS:
        try:
            jaxnn.save(net, tmp_path / "model.param")
        except jaxnn.Error as error:
            if f"no counterpart of {kind} " not in str(error):  # Of some of its options.
                raise
        else:
            assert_converts(net, tmp_path / "model.param", model.feeds)


def test_every_operator_has_cases():
    assert set(OPERATORS) - {kind for kind, _ in CASES} == MEDIAPIPE


@pytest.mark.parametrize(
    ("kind", "options"), [("CONV_2D", "Conv2D"), ("FULLY_CONNECTED", "FullyConnected")]
)
@pytest.mark.parametrize("asymmetric", [False, True])
def test_dynamic_range_kernels_round_their_input_as_litert_does(
    kind, options, asymmetric, tmp_path
):
    d = Draw(kind, "int8", 0)
    is_conv = kind == "CONV_2D"
    kernel, _ = d.filter(*[(6, 4), (6, 3, 3, 4)][is_conv], per_channel=asymmetric and is_conv)
    fields = d.window() if is_conv else {"asymmetricQuantizeInputs": asymmetric}
    operands = [T(normal(1, 5, 6, 4)), kernel, T(normal(6), stored=True)]
    model = Model().add(kind, operands, [T(normal(1))], options, **fields)
    path = model.write(tmp_path / "model.tflite")
    assert_same_outputs(jaxnn.load(path)(*model.feeds), run_litert(path.read_bytes(), model.feeds))


def test_exact_ties_round_as_in_each_reference_kernel(tmp_path):
    x = T(np.arange(-128, 128, dtype=np.int8).reshape(1, 16, 16, 1), 0.1)
    for kind, shape, options in [
        ("CONV_2D", (3, 1, 1, 1), "Conv2D"),
        ("FULLY_CONNECTED", (3, 1), "FullyConnected"),
    ]:
        kernel = T(np.int8([1, 3, -5]).reshape(shape), 0.3, stored=True)
        bias = T(np.int32([0, 1, 2**30 + 1]), np.float32(0.1) * np.float32(0.3), stored=True)
        fields = {"strideW": 1, "strideH": 1} if kind == "CONV_2D" else {}
        model = Model().add(
            kind, [x, kernel, bias], [T(np.int8(0), np.float32(0.3) * 2 / 10)], options, **fields
        )
        path = model.write(tmp_path / "model.tflite")
        assert_same_outputs(jaxnn.load(path)(x.values), run_litert(path.read_bytes(), model.feeds))


@pytest.mark.parametrize(("padding", "window"), [(1, 2), (1, 3), (2, 3)])
def test_mediapipes_deconvolution_agrees_with_xnnpack(padding, window, tmp_path):
    operands = [
        T(normal(1, 4, 6, 3)),
        T(normal(2, window, window, 3), stored=True),
        T(normal(2), stored=True),
    ]
    size = [(n - 1) * 2 + window - (window - 2) * (padding == 1) for n in (4, 6)]
    model = Model().add(
        "Convolution2DTransposeBias",
        operands,
        [T(normal(1, *size, 2))],
        struct.pack("<3i", padding, 2, 2),
    )
    path = model.write(tmp_path / "model.tflite")
    expected = run_litert(path.read_bytes(), model.feeds, OpResolverType.AUTO)
    assert_same_outputs(jaxnn.load(path)(*model.feeds), expected)


def test_mediapipes_unpooling_puts_the_maxima_back(tmp_path):
    x, options = normal(1, 4, 6, 3), struct.pack("<10i", 1, 2, 2, 2, 2, 0, 0, 0, 0, 0)
    pooled = [T(normal(1)), T(normal(1))]
    model = Model().add("MaxPoolingWithArgmax2D", [T(x)], pooled, options)
    model.add("MaxUnpooling2D", pooled, [T(normal(1))], options)
    maxima = x.reshape(1, 2, 2, 3, 2, 3).max((2, 4)).repeat(2, 1).repeat(2, 2)
    assert_close(jaxnn.load(model.write(tmp_path / "model.tflite"))(x), x * (x == maxima))


def test_gradients_pass_straight_through_the_rounding(tmp_path):
    d = Draw("CONV_2D", "int8", 0)
    model = d.model([d.x(1, 5, 5, 2), *d.filter(3, 2, 2, 2)], [d.y(60)], "Conv2D", **d.window())
    net = jaxnn.load(model.write(tmp_path / "model.tflite"))
    x = (np.float32(model.feeds[0]) - d.like[1]) * np.float32(d.like[0])
    gradients = (
        jax.grad(lambda net, x: net(x).sum(), (0, 1))(n, x) for n in (net, net.dequantized())
    )
    for ours, plain in zip(*map(jax.tree.leaves, gradients), strict=True):
        assert_close(ours, plain)
