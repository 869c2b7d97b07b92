"""Calibration, tables, distilling and training, on the embedded model and on small ones."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxnn
from jaxnn.cli.demo import FILES
from jaxnn.formats.ncnn.quantizer.blobs import is_quantized
from jaxnn.quantization.calibration import Histogram
from tests.oracle import assert_close, normal, run_ncnn, write_model

pytestmark = pytest.mark.usefixtures("_quick_compiles")
SAMPLES = normal(16, 3, 8, 8)


def in_ncnn(net, x, folder):
    jaxnn.save(net, path := folder / "int8.param")
    return run_ncnn(path, {net.inputs[0]: x}, net.outputs, use_packing_layout=False)[0]


def seeded(folder, *lines):
    return jaxnn.load(write_model(folder, "Input x 0 1 x", *lines), seed=0)


def int8_modes(net):
    return {node.name: node.op.int8_mode for node in net.graph.nodes if is_quantized(node.op)}


@pytest.fixture(scope="module")
def digits():
    data = np.load(FILES / "held_out.npz")
    net = jaxnn.load(FILES / "digits.param")
    return net, data["pixels"] / np.float32(16), data["labels"].astype(int)


@pytest.mark.parametrize("method", ["minmax", "percentile", "kl"])
def test_a_net_is_calibrated_in_one_pass_and_runs_in_ncnn(net, method, tmp_path):
    int8 = jaxnn.quantize(net, iter(SAMPLES), method=method)
    assert int8_modes(int8) == {"conv1": 2, "fire/dw": 1, "123": 2}
    assert "norm" not in int8.weights
    assert "norm" in net.weights
    assert_close(int8(SAMPLES[0]), in_ncnn(int8, SAMPLES[0], tmp_path))
    assert_close(int8(SAMPLES[0]), net(SAMPLES[0]), 0.1)


def test_the_methods_differ_in_what_they_make_of_an_outlier(tmp_path):
    net, x = seeded(tmp_path, "InnerProduct op 1 1 x y 0=1 2=100"), normal(1000, 100)
    x[0, 0] = 50
    ranges = {
        method: 127 / jaxnn.quantize(net, [x], method=method).weights["op"]["input_scale"][0]
        for method in ("minmax", "percentile", "kl")
    }
    assert ranges["minmax"] == pytest.approx(50)
    assert ranges["percentile"] == pytest.approx(np.quantile(abs(x), 0.9999), 0.02)
    assert 3 < ranges["kl"] < 15


@pytest.mark.parametrize("seed", range(5))
def test_a_histogram_that_grows_has_the_quantiles_of_all_its_values(seed):
    parts = [normal(500, seed=seed + i) * size for i, size in enumerate([0, 1e-3, 1, 0.1, 30])]
    histogram = Histogram()
    for part in parts:
        histogram.add(part)
    sizes = np.sort(abs(np.concatenate(parts[1:])))
    expected = np.searchsorted(sizes, np.linspace(0, sizes[-1], 2049), "right") / len(sizes)
    assert_close(histogram.cumulative()[20:], expected[20:], 0.005)


def test_neighbouring_convolutions_hand_on_int8_and_named_layers_stay_in_float(tmp_path):
    net = seeded(
        tmp_path,
        "Convolution a 1 1 x a 0=4 1=1 6=12",
        "BatchNorm norm 1 1 a norm 0=4",
        "Scale scale 1 1 norm scale 0=4 1=1",
        "Clip clip 1 1 scale clip 0=0.0 1=6.0",
        "Convolution head/b 1 1 clip b 0=4 1=1 6=16",
        "Pooling pool 1 1 b pool 0=1 4=1",
        "Convolution c 1 1 pool c 0=2 1=1 5=1 6=8 9=4",
    )
    int8 = jaxnn.quantize(net, SAMPLES)
    assert int8_modes(int8) == {"a": 102, "head/b": 2, "c": 2}
    assert_close(int8(SAMPLES[0]), in_ncnn(int8, SAMPLES[0], tmp_path))
    partly = jaxnn.quantize(net, SAMPLES, keep_float=["a", "head/*"])
    assert int8_modes(partly) == {"c": 2}
    for name in ("clip", "b"):
        assert_close(*(n.extract({"x": SAMPLES[0]}, name)[name] for n in (partly, net)), 1e-6)


def test_zero_channels_and_dead_blobs_get_finite_scales(net, tmp_path):
    net.weights["conv1"]["weight"][...] *= 0
    net.weights["norm"]["bias"][...] -= 100
    net.weights["123"]["weight"][:, 0] = 0
    int8 = jaxnn.quantize(net, SAMPLES)
    assert all(np.isfinite(array).all() for array in jax.tree.leaves(int8))
    assert_close(in_ncnn(int8, SAMPLES[0], tmp_path), net(SAMPLES[0]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"samples": []}, "at least one sample"),
        ({}, "either samples"),
        ({"samples": 3}, "iterable"),
        ({"samples": SAMPLES[0]}, r"sample 0: .* expects shape \(3, h, w\)"),
        ({"samples": [SAMPLES[0], normal(8, 8, 3)]}, "sample 1: .* channels-last"),
        ({"samples": [SAMPLES[0] * np.nan]}, "not finite"),
        ({"samples": SAMPLES, "method": "best"}, "one of 'auto', 'minmax'"),
        ({"samples": SAMPLES, "keep_float": "conv2"}, "similar names: 'conv1'"),
        ({"samples": SAMPLES, "keep_float": "*"}, "no layer left"),
    ],
)
def test_bad_arguments_are_refused(net, arguments, message):
    with pytest.raises(jaxnn.Error, match=message):
        jaxnn.quantize(net, **arguments)


def test_an_int8_net_is_not_quantised_again(net):
    with pytest.raises(jaxnn.Error, match="quantised already"):
        jaxnn.quantize(jaxnn.quantize(net, SAMPLES, method="kl"), SAMPLES)


def test_a_table_gives_the_same_net_however_it_was_saved(net, tmp_path):
    int8, table = jaxnn.quantize(net, SAMPLES), tmp_path / "model.table"
    jaxnn.int8.save_table(int8, table)
    text = table.read_text()
    assert [line.split()[0] for line in text.splitlines()[:2]] == ["conv1_param_0", "conv1"]
    for variant in (text, "\ufeff" + text.replace("\n", "\r\n\r\n").replace(" ", "\t")):
        table.write_bytes(variant.encode())
        again = jaxnn.quantize(net, table=table)
        assert jax.tree.all(jax.tree.map(np.array_equal, again.weights, int8.weights))
    table.write_text(text.replace("fire/dw_param_0", "#fire/dw_param_0"))
    assert set(int8_modes(jaxnn.quantize(net, table=table))) == {"conv1", "123"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("conv1 1,5", "line 1: .* decimal commas"),
        ("conv1 nan", "not negative"),
        ("conv1 0.000000", "the scale 0"),
        ("conv1 1\nconv1 2", "line 2: gives other scales"),
        ("conv1_param_0 1 2", "has 2 scales, but layer 'conv1' .* takes 4"),
        ("conv9 1", "'conv9', which the model lacks"),
    ],
)
def test_a_bad_table_is_refused(net, text, message, tmp_path):
    (table := tmp_path / "model.table").write_text(text)
    with pytest.raises(jaxnn.Error, match=message):
        jaxnn.quantize(net, table=table)


def test_the_report_predicts_the_error_of_quantising_each_layer_alone(digits):
    net, xs, _ = digits
    xs, logits = xs[:48], net.without_softmax()
    losses = jaxnn.int8.layer_losses(jaxnn.quantize(net, xs, method="kl"), xs)
    assert {loss.layer for loss in losses} == set(net.weights)
    expected = jax.vmap(logits)(xs)
    for loss in (losses[0], losses[-1]):
        alone = jaxnn.quantize(logits, xs, method="kl", keep_float=set(net.weights) - {loss.layer})
        error = (jax.vmap(alone)(xs) - expected) / expected.std(1, keepdims=True)
        assert loss.output_error == pytest.approx(np.sqrt(np.mean(error**2)), 0.25)


def clipping(net, xs):
    """An int8 net whose ranges are too narrow."""
    return jaxnn.quantize(net, xs[:32] * 0.6, method="kl")


def test_distilling_lowers_the_error_on_other_images(digits, tmp_path):
    net, xs, _ = digits
    int8 = clipping(net, xs)
    tuned = jaxnn.distill(int8, net, xs[:200], steps=100)
    before, after, expected = (jax.vmap(n.without_softmax())(xs[200:]) for n in (int8, tuned, net))
    assert np.mean((after - expected) ** 2) < np.mean((before - expected) ** 2) / 2
    assert int8_modes(tuned) == int8_modes(int8)
    assert_close(tuned(xs[0]), in_ncnn(tuned, xs[0], tmp_path))


def test_a_detector_is_distilled_before_its_detection_layer(tmp_path):
    net = seeded(
        tmp_path,
        "Convolution a 1 1 x a 0=8 1=1 5=1 6=24",
        "YoloDetectionOutput y 1 1 a y 0=3 1=1 4=1.0,2.0",
    )
    int8 = clipping(net, SAMPLES / 2)
    tuned = jaxnn.distill(int8, net, iter(SAMPLES), steps=100, rate=3e-3)
    before, after, expected = (n.cut("a")(SAMPLES[7]) for n in (int8, tuned, net))
    assert np.mean((after - expected) ** 2) < np.mean((before - expected) ** 2) / 2
    assert tuned.outputs == ("y",)
    with pytest.raises(jaxnn.Error, match="one shape"):
        jaxnn.distill(int8, net, [SAMPLES[0], SAMPLES[0, :, :4]])


def test_an_int8_net_learns_a_new_head_and_its_scales_only_when_asked(digits, tmp_path):
    net, xs, labels = digits
    with pytest.raises(jaxnn.Error, match="needs `samples`"):
        jaxnn.quantize(net, xs[:32], method="kl").replace_head(2)
    tuned = (
        jaxnn.quantize(net, xs[:32], method="kl").replace_head(2, samples=xs[:32]).without_softmax()
    )
    batches = [(xs[i : i + 32], labels[i : i + 32] % 2) for i in range(0, 480, 32)]

    def loss(model, batch):
        logits = jax.vmap(model)(batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    def scales():
        return np.concatenate(jax.tree.leaves(nnx.state(tuned, jaxnn.int8.ActivationScale)))

    first = scales()
    jaxnn.fit(tuned, batches, loss, jaxnn.relative_adam(2e-2), epochs=5)
    assert (scales() == first).all()
    jaxnn.fit(tuned, batches, loss, trainable=(nnx.Param, jaxnn.int8.ActivationScale))
    assert (scales() != first).all()
    giver = next(name for name, mode in int8_modes(tuned).items() if mode > 100)
    (taker,) = (
        node.name
        for node in tuned.graph.nodes
        if is_quantized(node.op)
        and node.inputs == next(n.outputs for n in tuned.graph.nodes if n.name == giver)
    )
    assert tuned.weights[giver]["output_scale"][0] == tuned.weights[taker]["input_scale"][0]
    assert np.mean(jax.vmap(tuned)(xs[480:]).argmax(1) == labels[480:] % 2) > 0.9
    assert_close(tuned(xs[0]), in_ncnn(tuned, xs[0], tmp_path))
