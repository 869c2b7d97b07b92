"""The layers take their arguments as JAX's own functions do, and say what shape they expect."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jaxnn
from jaxnn import layers
from tests.oracle import assert_close, normal, run_ncnn, write_model

pytestmark = pytest.mark.usefixtures("_quick_compiles")
AXES = "NWC", "WIO", "NWC"
sizes, steps = st.integers(1, 4), st.integers(1, 3)


@settings(max_examples=12)
@given(
    st.integers(7, 10),
    sizes,
    steps,
    st.integers(1, 2),
    st.sampled_from(["SAME", "VALID", "SAME_LOWER"]),
)
def test_a_convolution_pads_as_lax_does(size, window, stride, dilation, rule):
    x, kernel = normal(size, 2), normal(window, 2, 3)
    ours = layers.convolution(x, kernel, stride=stride, dilation=dilation, padding=rule)
    theirs = lax.conv_general_dilated(
        x[None], kernel, [stride], rule, None, [dilation], AXES, precision="highest"
    )
    assert_close(ours, theirs[0])


@settings(max_examples=12)
@given(sizes, sizes, steps, st.sampled_from(["SAME", "VALID"]))
def test_a_deconvolution_pads_as_lax_does(size, window, stride, rule):
    x, kernel = normal(size, 2), normal(window, 2, 3)
    theirs = lax.conv_transpose(
        x[None], kernel[::-1], [stride], rule, None, AXES, precision="highest"
    )
    assert_close(layers.deconvolution(x, kernel, stride=stride, padding=rule), theirs[0])


@pytest.mark.parametrize(
    ("mode", "rule"), list(enumerate(["FULL", "VALID", "SAME_UPPER", "SAME_LOWER"]))
)
def test_pooling_has_ncnns_rules_by_name(mode, rule, tmp_path):
    path = write_model(tmp_path, "Input x 0 1 x", f"Pooling p 1 1 x y 1=3 2=2 5={mode}")
    (expected,) = run_ncnn(path, {"x": (x := normal(2, 8, 7))}, ["y"])
    assert_close(layers.max_pool(x.transpose(1, 2, 0), 3, 2, rule), expected.transpose(1, 2, 0))


def test_one_number_stands_for_all_spatial_axes():
    x, kernel = normal(4, 6, 2), normal(3, 3, 2, 2)
    assert layers.pad(x, 1).shape == layers.convolution(x, kernel, padding=2).shape == (6, 8, 2)
    assert layers.convolution(x, kernel, padding=(0, 1), stride=np.int64(1)).shape == (2, 6, 2)
    assert layers.resize(x, 3).shape == layers.adaptive_pool(x, 3).shape == (3, 3, 2)


IMAGE, ROWS = jnp.ones((5, 5, 3)), jnp.ones((4, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layers.convolution(IMAGE, np.ones((3, 3, 4, 2))), "(h, w, 4), but got (5, 5, 3)"),
        (lambda: layers.convolution(IMAGE[None], np.ones((3, 3, 3, 2))), "but got (1, 5, 5, 3)"),
        (lambda: layers.convolution(IMAGE, np.ones((1, 1, 3, 2)), ROWS[0]), "(2,), but got (3,)"),
        (lambda: layers.deconvolution(IMAGE, ROWS), "(*window, in, out), but got (4, 3)"),
        (lambda: layers.max_pool(IMAGE[None], (2, 2), 2), "3 spatial axes, but got (2, 2)"),
        (lambda: layers.max_pool(IMAGE, 2, 2, "CIRCULAR"), "'SAME'"),
        (lambda: layers.dense(ROWS, ROWS), "(..., 4), but got (4, 3)"),
        (lambda: layers.scale(IMAGE, np.ones(5)), "(3,), but got (5,)"),
        (lambda: layers.rnn(ROWS, np.ones(2), ROWS, ROWS, ROWS), "(3, 2), but got (4, 3)"),
        (lambda: layers.attention(IMAGE, IMAGE.T, IMAGE, scale=1), "(heads, keys, 3), but got"),
        (lambda: layers.depth_to_space(ROWS, 2), "(h, w, channels), but got (4, 3)"),
        (lambda: layers.grid_sample(IMAGE, ROWS), "(..., 2), but got (4, 3)"),
        (lambda: layers.quantized_average_pool(IMAGE, 2, 2), "integers, but got float32"),
    ],
)
def test_a_wrong_argument_is_told_with_the_expected_one(call, message):
    with pytest.raises(jaxnn.Error) as raised:
        call()
    assert message in str(raised.value)
