import jax
import numpy as np
import pytest
from flax import nnx

import jaxnn
from jaxnn.ops.ncnn import custom
from tests.oracle import assert_close, normal, write_model

X = normal(2, 4, 6)


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(custom, "DEFINITIONS", {})


def test_unknown_types_load_are_listed_together_and_can_be_cut_around(tmp_path):
    lines = ["Input x 0 1 x", "ReLU r 1 1 x a", "Foo f 1 1 a b 0=1", "Bar g 1 1 b y"]
    net = jaxnn.load(write_model(tmp_path, *lines))
    with pytest.raises(jaxnn.Error, match=r"'Foo', 'Bar'.*register_layer.*net\.cut\(\['a'\]\)"):
        net(X)
    assert_close(net.cut("a")(X), X.clip(0))


def test_bytes_left_over_beside_an_unknown_type_are_an_error(tmp_path):
    with pytest.raises(jaxnn.Error, match=r"8 bytes left over.*'Foo' may have weights"):
        jaxnn.load(write_model(tmp_path, "Input x 0 1 x", "Foo f 1 1 x y", weights=bytes(8)))


def test_a_registered_function_gets_blobs_in_file_order_and_its_parameters(tmp_path):
    @jaxnn.register_layer("Halves")
    def halves(x, params):
        return x[:1] * params[0], x[1:]

    lines = ["Input x 0 1 x", "Pooling p 1 1 x a 1=1", "Halves h 1 2 a y z 0=1.5"]
    y, z = jaxnn.load(write_model(tmp_path, *lines))(X)
    assert_close(y, X[:1] * 1.5)
    assert_close(z, X[1:])


def test_registered_weights_are_read_trained_and_saved(tmp_path):
    @jaxnn.register_layer(
        "Affine", weights=lambda p: {"gain": (p[0],), "shift": (1,)}, tagged=["gain"]
    )
    def affine(x, weights):
        return x * weights["gain"] + weights["shift"]

    gain = np.arange(6, dtype=np.float16)
    data = bytes.fromhex("476b3001") + gain.tobytes() + np.float32(2).tobytes()
    net = jaxnn.load(write_model(tmp_path, "Input x 0 1 x", "Affine a 1 1 x y 0=6", weights=data))
    assert_close(net(X), X * gain + 2)
    gradients = jax.tree.leaves(nnx.grad(lambda m: m(X).sum())(net))
    assert_close(gradients[0], X.sum((0, 1)))
    jaxnn.save(net, tmp_path / "saved.param")
    assert (tmp_path / "saved.bin").read_bytes() == data


def test_focus_is_built_in_with_yolov5s_order(tmp_path):
    net = jaxnn.load(write_model(tmp_path, "Input x 0 1 x", "YoloV5Focus f 1 1 x y"))
    parts = X[:, ::2, ::2], X[:, 1::2, ::2], X[:, ::2, 1::2], X[:, 1::2, 1::2]
    assert_close(net(X), np.concatenate(parts))


def test_a_type_of_ncnns_own_cannot_be_replaced():
    with pytest.raises(jaxnn.Error, match="cannot be replaced"):
        jaxnn.register_layer("ReLU")
