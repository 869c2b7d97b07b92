"""Replacing a blob in mid-graph, and gradients with respect to one."""

import jax
import numpy as np
import pytest

import jaxnn
from tests import corpus
from tests.oracle import assert_close, needs_data, normal, run_ncnn

X = normal(3, 8, 8)


def test_a_replaced_blob_gives_what_ncnn_gives_when_fed_it(net, model):
    feeds = {"data": X, "dw": normal(4, 8, 8, seed=1)}  # The skip connection goes around it.
    y = net.extract(feeds, "prob")["prob"]
    assert_close(y, *run_ncnn(model, feeds, ["prob"]))
    assert not np.allclose(y, net(X), atol=1e-4)


@pytest.mark.parametrize("blob", ["conv1", "relu", "left", "pool"])
def test_the_gradient_at_a_blob_is_the_slope_that_ncnn_shows(blob, net, model):
    value = np.asarray(net.extract({"data": X}, blob)[blob])
    gradient = jax.grad(lambda v: net.extract({"data": X, blob: v}, "logits")["logits"][0])(value)
    step = 1e-2 * np.sign(gradient) * (abs(value) > 0.1)
    up, down = (run_ncnn(model, {"data": X, blob: value + s}, ["logits"])[0] for s in (step, -step))
    assert up[0] > down[0]
    assert np.vdot(gradient, step) == pytest.approx((up[0] - down[0]) / 2, rel=0.02)


@needs_data
@pytest.mark.usefixtures("_quick_compiles")
def test_a_quantised_tflite_net_has_gradients_at_an_inner_blob():
    net = jaxnn.load(corpus.path("micro_speech_int8"))
    dense = next(layer for layer in net.summary().layers if layer.type == "FULLY_CONNECTED")
    (blob,), (logits,) = dense.inputs, dense.outputs
    value = net.extract({net.inputs[0]: np.ones(net.input_shapes[0])}, blob)[blob]
    gradient = jax.grad(lambda v: net.extract({blob: v}, logits)[logits][0, 1])(value)
    assert_close(gradient.ravel(), net.weights[dense.name]["weight"][...][:, 1])
