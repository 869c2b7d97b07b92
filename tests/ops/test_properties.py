"""Random configurations of each layer type, against the ncnn wheel."""

import os

import numpy as np
import pytest

import jaxnn
from jaxnn.ops.ncnn import LAYER_TYPES
from tests.ops.configurations import DRAWERS, build
from tests.oracle import assert_close, assert_same_result, normal, run_ncnn, write_model

pytestmark = pytest.mark.usefixtures("_quick_compiles")

NOT_IN_THE_WHEEL = {"ArgMax", "SPP"}
MANY_MODES = ("onvolution", "Pooling", "Op", "Interp", "Crop", "Gemm", "Reduction", "GridSample")


def seeds(kind):
    count = (
        40 if os.environ.get("JAXNN_ALL_CASES") else 6 if any(m in kind for m in MANY_MODES) else 2
    )
    return range(count)


@pytest.mark.parametrize(
    ("kind", "seed"), [(k, s) for k in DRAWERS if k not in NOT_IN_THE_WHEEL for s in seeds(k)]
)
def test_a_random_layer_agrees_with_ncnn(kind, seed, tmp_path):
    net, path, feeds = build(kind, seed, tmp_path)
    for actual, expected in zip(
        net(feeds).values(), run_ncnn(path, feeds, net.outputs), strict=True
    ):
        assert_same_result(kind, actual, expected)


def test_every_type_that_computes_has_random_configurations():
    apart = {name for name, layer in LAYER_TYPES.items() if name not in DRAWERS}
    families = {LAYER_TYPES[name].__module__.split(".")[-1] for name in apart - {"Input"}}
    assert families == {"quantization"}


@pytest.mark.parametrize(
    "line",
    [
        "Concat op 2 1 a b y 0=0",
        "Concat op 2 1 a b y 0=-1",
        "BinaryOp op 2 1 a b y 0=1",
        "CopyTo op 2 1 a b y",
        "Crop op 1 1 a y 0=1 1=2 2=1 3=2 4=2 5=2",
        "Slice op 1 1 a y 0=2,1 1=1",
        "Softmax op 1 1 a y 0=1 1=1",
        "Flip op 1 1 a y 0=0,2",
        "GLU op 1 1 a y 0=0",
        "CumulativeSum op 1 1 a y 0=2",
        "Padding op 1 1 a y 0=1 3=2 7=1 4=2",
        "Reduction op 1 1 a y 1=0 3=0, 5=1",
        "Reduction op 1 1 a y 1=0 3=1, 5=1",
        "Reduction op 1 1 a y 1=0 3=0,2 4=1 5=1",
    ],
)
def test_axes_keep_their_meaning_after_a_channels_last_layer(line, tmp_path):
    inputs = ["Input x 0 1 x", "Input b 0 1 b", "Pooling pool 1 1 x a 1=1"]
    path = write_model(tmp_path, *inputs, line)
    feeds = {"x": normal(4, 5, 6), "b": normal(4, 5, 6, seed=1)}
    assert_close(jaxnn.load(path).extract(feeds, "y")["y"], *run_ncnn(path, feeds, ["y"]))


def test_arg_max_gives_values_above_indices_and_prefers_the_later_of_equals(tmp_path):
    net = jaxnn.load(write_model(tmp_path, "Input x 0 1 x", "ArgMax op 1 1 x y 0=1 1=3"))
    assert net([1.0, 7.0, 3.0, 7.0]).tolist() == [[7, 7, 3], [3, 1, 2]]


def test_spp_lists_each_level_channel_by_channel(tmp_path):
    net = jaxnn.load(write_model(tmp_path, "Input x 0 1 x", "SPP op 1 1 x y 0=0 1=2"))
    x = normal(3, 4, 6)
    levels = x.max((1, 2)), x.reshape(3, 2, 2, 2, 3).max((2, 4)).ravel()
    assert_close(net(x), np.concatenate(levels))
