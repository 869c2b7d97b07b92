import jax
import numpy as np
import pytest
from flax import nnx

import jaxnn
from tests import corpus
from tests.oracle import assert_close, needs_data, normal, run_ncnn, used_rows, write_model

pytestmark = pytest.mark.usefixtures("_quick_compiles")

X = normal(3, 8, 8)
START = "Input x 0 1 x", "Convolution body 1 1 x a 0=4 1=1 6=12"


def seeded(folder, *lines):
    return jaxnn.load(write_model(folder, *START, *lines), seed=0)


def shapes_in_ncnn(net, folder, x=X):
    """The output shapes, after checking that ncnn gets the same from the saved file."""
    jaxnn.save(net, folder / "new.param", storage="fp32")
    feeds = {net.inputs[0]: x}
    for actual, expected in zip(
        net(feeds).values(), run_ncnn(folder / "new.param", feeds, net.outputs)
    ):
        assert_close(actual, expected)
    return [y.shape for y in net(feeds).values()]


@pytest.mark.parametrize("n", [2, 5])
def test_only_the_head_is_new_and_the_original_stays(net, n, tmp_path):
    before, new = net(X), net.replace_head(n)
    assert shapes_in_ncnn(new, tmp_path) == [(n,)]
    assert not new.weights["123"]["bias"][...].any()
    np.testing.assert_array_equal(
        new.weights["conv1"]["weight"][...], net.weights["conv1"]["weight"][...]
    )
    np.testing.assert_array_equal(net(X), before)
    assert not np.array_equal(new(X), net.replace_head(n, seed=1)(X))


HEAD = "Convolution head 1 1 a b 0=18 1=1 5=1 6=72 -23330=4,3,8,8,18"


@pytest.mark.parametrize(
    ("lines", "shapes"),
    [
        (["Pooling p 1 1 b c 4=1 -23330=4,1,18,1,1", "Reshape r 1 1 c y 0=18 1=1"], [(1, 24)]),
        (["Reshape r 1 1 b c 0=-1 1=6 2=3", "Permute p 1 1 c y 0=1"], [(3, 64, 8)]),
        (["Reshape r 1 1 b y 0=1152"], [(1536,)]),
        (['Reshape r 1 1 b y 6="*(0w,0h),18"'], [(24, 64)]),
        (
            ["BatchNorm n 1 1 b c 0=18", "Scale s 1 1 c d 0=18 1=1", "PReLU p 1 1 d y 0=18"],
            [(24, 8, 8)],
        ),
        (["Slice s 1 2 b c z 0=14,-233", "Reshape r 1 1 c y 0=-1 1=14"], [(4, 8, 8), (20, 64)]),
        (["Convolution next 1 1 b y 0=2 1=3 6=324"], [(2, 6, 6)]),
    ],
)
def test_the_sizes_after_a_head_follow(lines, shapes, tmp_path):
    new = seeded(tmp_path, HEAD, *lines).replace_head(24, layers=["head"])
    assert shapes_in_ncnn(new, tmp_path) == shapes
    assert "-23330" not in (tmp_path / "new.param").read_text()


def test_classes_that_are_joined_to_boxes_and_split_again_follow(tmp_path):
    net = seeded(
        tmp_path,
        "Split s 1 2 a a1 a2",
        "Convolution boxes 1 1 a1 b 0=8 1=1 6=32",
        "Convolution classes 1 1 a2 c 0=3 1=1 6=12",
        "Concat join 2 1 b c d",
        "Reshape r 1 1 d e 0=-1 1=11",
        "Slice apart 1 2 e y z 0=8,3",
    )
    with pytest.raises(jaxnn.Error, match=r"pass `layers=`, from 'boxes', 'classes'"):
        net.replace_head(5)
    assert shapes_in_ncnn(net.replace_head(5, layers="classes"), tmp_path) == [(8, 64), (5, 64)]


def test_a_gemm_can_be_a_head(tmp_path):
    net = seeded(
        tmp_path, "Reshape r 1 1 a b 0=256 1=1", "Gemm g 1 1 b y 3=1 5=1 6=1 8=7 9=256 10=4"
    )
    assert shapes_in_ncnn(net.replace_head(3), tmp_path) == [(1, 3)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"n": 0}, "positive number"), ({"n": 2, "layers": "relu"}, "heads are '123'")],
)
def test_an_impossible_head_is_refused(net, arguments, message):
    with pytest.raises(jaxnn.Error, match=message):
        net.replace_head(**arguments)


def test_without_softmax_ends_at_the_logits_even_before_a_reshape(net, tmp_path):
    assert (
        net.without_softmax().outputs
        == net.without_softmax().without_softmax().outputs
        == ("logits",)
    )
    reshaped = seeded(tmp_path, "Softmax s 1 1 a b", "Reshape r 1 1 b y 0=-1 1=4")
    assert_close(jax.nn.softmax(reshaped.without_softmax()(X), 0), reshaped(X))
    nnx.update(reshaped, nnx.state(reshaped.without_softmax()))


@needs_data
@pytest.mark.parametrize(("name", "n"), [("yolo_fastest_1_1", 24), ("wechat_qr_detect", 18)])
def test_a_detection_layer_follows_its_new_heads(name, n, tmp_path):
    net, feeds = corpus.load(name), corpus.feeds(name)
    layers = ["120_854", "129_922"] if n == 24 else [f"cls{i}/conv" for i in range(1, 6)]
    new = net.replace_head(n, layers=layers)
    for layer in layers:  # Scores that are sure enough, and far enough apart to be sorted alike.
        new.weights[layer]["weight"][...] *= 10
    jaxnn.save(new, tmp_path / "new.param", storage="fp32")
    (expected,) = run_ncnn(tmp_path / "new.param", feeds, new.outputs)
    rows = used_rows(new(*feeds.values()))
    assert 1 < rows[:, 0].max() <= 3
    assert_close(rows[:, 1], expected[:, 1])


def test_an_ssds_number_of_classes_follows_its_new_head(tmp_path):
    net = seeded(
        tmp_path,
        "Split s 1 4 a a1 a2 a3 a4",
        "Convolution boxes 1 1 a1 b 0=4 1=1 6=16",
        "Convolution classes 1 1 a2 c 0=3 1=1 6=12",
        "PriorBox priors 2 1 a3 a4 p -23300=1,4.0",
        "DetectionOutput out 3 1 b c p y 0=3",
    )
    jaxnn.save(net.replace_head(5, layers="classes"), tmp_path / "new.param")
    assert (tmp_path / "new.param").read_text().endswith(" b c p y 0=5\n")


def test_a_new_head_drops_the_old_labels(model):
    model.with_suffix(".labels.txt").write_text("a\nb\nc\nd\ne\n")
    net = jaxnn.load(model)
    assert "labels" in net.metadata
    assert "labels" not in net.replace_head(5).metadata


def test_a_derived_net_survives_the_donation_of_the_originals_weights(net):
    expected, part = net(X), net.cut(net.outputs)
    for array in jax.tree.leaves(net):
        jax.jit(lambda x: x + 1, donate_argnums=0)(array)
    np.testing.assert_array_equal(part(X), expected)


@needs_data
def test_a_new_head_leaves_the_shape_of_an_arg_max_alone():
    net = corpus.load("deeplabv3_dm05_uint8").dequantized()
    assert net.replace_head(42).graph.tensor("ArgMax").shape == net.graph.tensor("ArgMax").shape
