"""Each type's int8 arithmetic, against the ncnn wheel."""

import os

import jax
import numpy as np
import pytest

import jaxnn
from jaxnn.ops.ncnn import LAYER_TYPES
from tests.ops.configurations import build
from tests.ops.test_gradients import as_function, gradient_of, is_finite, zeros_like
from tests.oracle import assert_close, normal, run_ncnn, write_model

pytestmark = pytest.mark.usefixtures("_quick_compiles")
KINDS = [k for k, layer in LAYER_TYPES.items() if any(p.int8 for p in layer.declared().values())]
SEEDS = range(20 if os.environ.get("JAXNN_ALL_CASES") else 2)


def seeded(folder, *lines):
    path = write_model(folder, *lines)
    jaxnn.save(jaxnn.load(path, seed=0), path)
    return jaxnn.load(path), path


def assert_agrees(net, path, feeds):
    # With packing, ncnn's depthwise kernel divides by its scales to 12 bits only.
    expected = run_ncnn(path, feeds, net.outputs, use_packing_layout=False)
    for run in (net, net.compile()):
        for actual, theirs in zip(run(feeds).values(), expected, strict=True):
            assert_close(actual, theirs)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_random_layer_is_quantised_for_ncnn_and_has_its_float_gradients(kind, seed, tmp_path):
    net, path, feeds = build(kind, seed, tmp_path)
    if getattr(net.graph.nodes[-1].op, "dynamic", False):
        with pytest.raises(jaxnn.Error, match="no layer left"):
            jaxnn.quantize(net, [feeds], method="kl")
        return
    int8 = jaxnn.quantize(net, [feeds], method="minmax")
    jaxnn.save(int8, path)
    assert_agrees(saved := jaxnn.load(path), path, feeds)
    assert jax.tree.all(jax.tree.map(np.array_equal, int8(feeds), saved(feeds)))

    gradients = []
    for each in (int8, int8.dequantized()):
        function, arguments = as_function(each, feeds)
        gradient = jax.jit(gradient_of(function))
        gradients.append(gradient(*arguments))
        assert is_finite(gradient(arguments[0], zeros_like(arguments[1])))
    if not getattr(net.graph.nodes[-1].op, "activation_type", 0):  # A kink may be crossed.
        for name, expected in gradients[1][1].items():
            assert_close(gradients[0][1][name], expected, 0.1)
        if "bias" in net.weights.get("op", ()):
            assert_close(*(g[0]["weights"]["op"]["bias"][...] for g in gradients), 0.1)


@pytest.mark.parametrize("term", [400, 411, 602, 610, 800, 812])
@pytest.mark.parametrize(
    "line",
    [
        "Gemm op 1 1 x y 3=1 5=1 6=1 8=5 9=70 10=4",
        "MultiHeadAttention op 1 1 x y 0=6 1=2 2=420 3=70 4=70",
    ],
)
def test_weights_in_blocks_agree_with_ncnn_and_with_their_float_form(line, term, tmp_path):
    net, path = seeded(tmp_path, "Input x 0 1 x", f"{line} 18={term}")
    assert_agrees(net, path, {"x": (x := normal(3, 70))})
    assert_close(net(x), net.dequantized()(x), 0.05 if term >= 800 else 1e-5)


@pytest.mark.parametrize(
    "line",
    [
        "Quantize op 1 1 x y",
        "Quantize op 1 1 x y 0=8",
        "Dequantize op 1 1 x y 0=8 1=1",
        "Requantize op 1 1 x y 1=8 2=8 3=2 4=0.1,",
        "ConvolutionDepthWise op 1 1 x y 0=8 1=3 6=72 7=8 8=2",
        "ConvolutionDepthWise op 1 1 x y 0=8 1=3 4=1 6=288 7=2 8=101 18=-3.7",
        "ConvolutionDepthWise op 1 1 x y 0=8 1=3 6=72 7=8 8=102",
    ],
)
def test_conversions_and_every_scale_term_agree_with_ncnn(line, tmp_path):
    x = normal(8, 5, 6) * 3
    feeds = {"x": np.int32(x) if line.startswith(("De", "Re")) else x}
    assert_agrees(*seeded(tmp_path, "Input x 0 1 x", line), feeds)


CHAIN = (
    "Input x 0 1 x",
    "Convolution a 1 1 x a 0=8 1=1 5=1 6=24 8=102",
    "ReLU relu 1 1 a relu",
    "Padding pad 1 1 relu pad 0=1 5=20.9",
    "Split split 1 2 pad left right",
    "ConvolutionDepthWise b 1 1 left b 0=8 1=3 6=72 7=8 8=1",
    "InnerProduct c 1 1 right c 0=3 2=720 8=2",
)


def test_an_int8_blob_is_handed_on_without_rounding_it_again(tmp_path):
    net, path = seeded(tmp_path, *CHAIN)
    net.weights["a"]["output_scale"][...] *= 1.5  # No longer the scale that its readers expect.
    jaxnn.save(net, path)
    assert_agrees(net, path, {"x": (x := normal(3, 5, 5) / 2)})
    steps = net.extract({"x": x}, "pad")["pad"]
    assert_close(steps, *run_ncnn(path, {"x": x}, ["pad"]), 0)
    assert_close(net.cut("b", "pad")(steps), net(x)[0], 0)
    for plain, int8 in zip(net.dequantized()(x), net(x)):
        assert_close(plain, int8, 0.05)


def test_halves_round_away_from_zero_and_stop_at_127(tmp_path):
    net = jaxnn.load(
        write_model(
            tmp_path, "Input x 0 1 x", "Quantize q 1 1 x y", weights=np.float32(2).tobytes()
        )
    )
    assert net([0.25, -0.25, 1.25, -99, 99]).tolist() == [1, -1, 3, -127, 127]
    assert jax.grad(lambda x: net(x).sum())(np.float32([0.3, 99])).tolist() == [2, 0]


def test_long_sums_are_exact_and_odd_bytes_and_scales_survive(tmp_path):
    count, rng = 40_000, np.random.default_rng(0)
    kernel = rng.integers(100, 128, (3, count), np.int8)
    kernel[0, 0] = -128
    data = b"\x38\x4b\x0d\x00" + kernel.tobytes() + np.float32([1, 0, np.inf, 1]).tobytes()
    line = f"InnerProduct op 1 1 x y 0=3 2={3 * count} 8=2"
    net = jaxnn.load(write_model(tmp_path, "Input x 0 1 x", line, weights=data))
    x = rng.integers(100, 128, count)
    assert net(np.float32(x)).tolist() == [np.float32(kernel[0] @ x), 0, 0]
    assert net.dequantized()(np.float32(x))[1:].tolist() == [0, 0]
    jaxnn.save(net, tmp_path / "again.param")
    assert (tmp_path / "again.bin").read_bytes() == data


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ConvolutionDepthWise op 1 1 x y 0=2 1=1 6=2 7=2 8=3", "reads no scales"),
        ("Gemm op 1 1 x y 3=1 5=1 8=5 9=7 18=500", "does not know"),
        ("Gemm op 1 1 x y 5=1 8=5 9=7 18=400", "transposed B"),
    ],
)
def test_a_term_that_ncnn_cannot_run_is_refused(line, message, tmp_path):
    with pytest.raises(jaxnn.Error, match=message):
        jaxnn.load(write_model(tmp_path, "Input x 0 1 x", line), seed=0)
