"""What the range of a quantised TFLite tensor means for gradients, floats and new heads."""

import jax
import numpy as np
import pytest

import jaxnn
from jaxnn.core import Tensor
from jaxnn.formats.tflite.quantizer import ranges
from tests.litert import Model, T
from tests.oracle import assert_close


@pytest.fixture
def doubler(tmp_path):
    """Gives `2 * x`, in a range from 0 to 2.55."""
    x, kernel = T(np.zeros((1, 1), np.int8), 0.05), T(np.int8([[100]]), 0.02, stored=True)
    bias, y = T(np.int32([0]), 0.001, stored=True), T(np.zeros((1, 1), np.int8), 0.01, -128)
    model = Model().add("FULLY_CONNECTED", [x, kernel, bias], [y], "FullyConnected")
    return jaxnn.load(model.write(tmp_path / "doubler.tflite"))


def test_there_is_no_gradient_outside_the_range(doubler):
    slope = jax.vmap(jax.grad(lambda x: doubler(x[None])[0]))
    assert_close(slope(np.float32([-1, 1, 2])), [0, 2, 0])


def test_a_range_that_starts_at_zero_is_a_relu_in_floats(doubler):
    assert_close(doubler.dequantized()(np.float32([[-1], [1], [2]])), [[0], [2], [4]])


def test_a_widened_range_covers_both_ends_of_what_was_seen():
    wider = ranges._widened(Tensor((1,), "int8", (0.01,), (-128,)), -3.0, 1.0)
    assert_close([wider.real(end) for end in wider.limits()], [-3, 2.55], 0.005)


def test_a_new_head_that_a_fixed_range_would_clip_is_refused(tmp_path):
    x = T(np.zeros((1, 4), np.int8), 1.0)
    head, gate, y = (T(x.values, 1 / 256, -128) for _ in range(3))
    kernel = T(np.ones((4, 4), np.int8), 0.01, stored=True)
    model = Model().add("FULLY_CONNECTED", [x, kernel, None], [head], "FullyConnected")
    model.add("LOGISTIC", [x], [gate])
    model.add("CONCATENATION", [head, gate], [y], "Concatenation", axis=1)
    net = jaxnn.load(model.write(tmp_path / "a.tflite"))
    with pytest.raises(jaxnn.Error, match="would clip the new head"):
        net.replace_head(8, layers=net.graph.nodes[0].name, samples=[np.full((1, 4), 99.0)])
