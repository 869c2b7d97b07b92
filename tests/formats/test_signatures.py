"""TFLite files with several entry points."""

import json

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxnn
from tests.litert import Model, T, open_litert
from tests.oracle import assert_close, normal

pytestmark = pytest.mark.usefixtures("_quick_compiles")


def write_codec(path):
    """Two signatures share a kernel. In one, an input and an output have the same name."""
    kernel, model = T(normal(3, 4), stored=True), Model()
    x, code = T(normal(1, 4)), T(normal(1, 3))
    model.add("FULLY_CONNECTED", [x, kernel, None], [code], "FullyConnected")
    model.signature("encode", {"x": x}, {"code": code})
    other, memory, y, new = Model(model), T(normal(1, 4)), T(normal(1, 4)), T(normal(1, 4))
    other.add("BATCH_MATMUL", [code, kernel], [y], "BatchMatMul").add(
        "ADD", [y, memory], [new], "Add"
    )
    other.add(
        "FULLY_CONNECTED",
        [new, T(normal(2, 4, seed=1), stored=True), None],
        [z := T(normal(1, 2))],
        "FullyConnected",
    )
    other.ends(outputs=[z, new]).signature(
        "decode", {"memory": memory, "code": code}, {"memory": new, "z": z}
    )
    return model.write(path)


@pytest.fixture
def path(tmp_path):
    return write_codec(tmp_path / "a.tflite")


FEEDS = {
    "encode": {"x": normal(1, 4)},
    "decode": {"code": normal(1, 3), "memory": normal(1, 4, seed=2)},
}


def assert_litert_agrees(net, path):
    interpreter = open_litert(path.read_bytes())
    for name, feeds in FEEDS.items():
        expected, view = interpreter.get_signature_runner(name)(**feeds), net.signature(name)
        for actual in (view(feeds), view.compile()(feeds)):
            assert actual.keys() == expected.keys()
            for key, y in expected.items():
                assert_close(actual[key], y)


def test_a_signature_has_its_own_names_and_litert_s_results(path):
    net = jaxnn.load(path)
    assert net.signatures == net.signature("decode").signatures == ("encode", "decode")
    assert (net.signature("decode").inputs, net.signature("decode").outputs) == (
        ("memory", "code"),
        ("memory", "z"),
    )
    assert_litert_agrees(net, path)
    with pytest.raises(jaxnn.Error, match="no signature 'decod', only 'encode', 'decode'"):
        net.signature("decod")


@pytest.mark.parametrize("saved", [None, "encode", "decode"])
def test_training_through_one_changes_all_and_saving_keeps_all(path, saved):
    net, before = jaxnn.load(path), open_litert(path.read_bytes())
    assert [x.shape for x in jax.tree.leaves(nnx.state(net))] == [(4, 2), (4, 3)]
    old = net(FEEDS["encode"]["x"])
    batch = {name: np.vstack([x, -x]) for name, x in FEEDS["decode"].items()}
    jaxnn.fit(
        net.signature("decode"),
        [batch],
        lambda net, x: (net(x)["z"] ** 2).mean(),
        optax.sgd(0.01),
        progress=False,
    )
    assert abs(net(FEEDS["encode"]["x"]) - old).max() > 1e-3
    jaxnn.save(net.signature(saved) if saved else net, path)
    assert_litert_agrees(net, path)
    after = open_litert(path.read_bytes())
    assert after.get_signature_list() == before.get_signature_list()
    assert [x["name"] for x in after.get_input_details()] == [
        x["name"] for x in before.get_input_details()
    ]
    assert len(jax.tree.leaves(jaxnn.load(path))) == 2


def test_a_derived_net_keeps_the_other_signatures_and_a_cut_the_same_keys(path):
    net = jaxnn.load(path)
    for derived in (net.dequantized(), net.replace_head(3), jaxnn.quantize(net, scheme="weights")):
        jaxnn.save(derived, path)
        assert_litert_agrees(derived, path)
    assert_close(
        net.replace_head(3).signature("decode")(FEEDS["decode"])["z"],
        net.signature("decode")(FEEDS["decode"])["z"],
    )
    part = net.signature("decode").cut("z")
    assert part.signatures == ("decode",)
    assert jax.tree.structure(part.weights) == jax.tree.structure(net.weights)


def test_the_commands_take_a_signature(path, jaxnn_command, tmp_path):
    np.savez(tmp_path / "x.npz", **FEEDS["decode"])
    (report,) = json.loads(
        jaxnn_command("run", path, "x.npz", "--signature", "decode", "--json").out
    )
    assert report["shapes"] == {"memory": [1, 4], "z": [1, 2]}
    assert "BATCH_MATMUL" in jaxnn_command("inspect", path, "--signature", "decode").out
    assert "encode, decode" in jaxnn_command("inspect", path).out
    result = jaxnn_command("verify", path, "--signature", "decode")
    assert not result.failed
    assert "3 of 3 blobs" in result.out
    assert jaxnn.verify(jaxnn.load(path).signature("decode")).passed


def test_a_checkpoint_of_the_first_subgraph_alone_still_opens(path, tmp_path):
    net = jaxnn.load(path)
    first, options = net.cut(net.outputs), {"checkpoints": tmp_path / "run", "progress": False}
    for each in (first, net):
        jaxnn.fit(each, [normal(2, 4)], lambda net, x: (net(x) ** 2).mean(), **options)
    assert_close(net(normal(1, 4)), first(normal(1, 4)))
    assert abs(net(normal(1, 4)) - jaxnn.load(path)(normal(1, 4))).max() > 1e-5
