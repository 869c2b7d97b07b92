"""A new net keeps what the old one had: its description, adapters, type and mode."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxnn
from jaxnn import tasks
from jaxnn.net import unpack
from tests.oracle import assert_close, normal, write_model

pytestmark = pytest.mark.usefixtures("_quick_compiles")
XS = normal(8, 3, 8, 8)
LAYERS = [
    "Input x 0 1 x 0=8 1=8 2=3",
    "Convolution first 1 1 x a 0=16 1=3 5=1 6=432",
    "Scale scale 1 1 a b 0=16 1=1",
    "ReLU relu 1 1 b c",
    "Convolution second 1 1 c d 0=16 1=3 5=1 6=2304 9=1",
    "Pooling pool 1 1 d e 0=1 4=1",
    "InnerProduct dense 1 1 e logits 0=5 1=1 2=80",
    "Softmax prob 1 1 logits prob",
]
STEPS = {
    "describe": lambda net: tasks.describe(net, labels=["a", "b", "c", "d", "e"]),
    "optimize": jaxnn.optimize,
    "dequantized": jaxnn.Net.dequantized,
    "prune": lambda net: jaxnn.prune(net, XS, flops=0.6),
    "distill": lambda net: jaxnn.distill(net, net, XS, steps=1, progress=False),
}


@pytest.fixture
def plain(tmp_path):
    return tasks.describe(jaxnn.load(write_model(tmp_path, *LAYERS), seed=0), norm=0.5)


def trained(net):
    """As if its adapters had learnt something."""
    state = nnx.state(net, nnx.LoRAParam)
    nnx.update(net, jax.tree.map(lambda x: x + 0.02 * normal(*x.shape), state))
    return net


def kinds(net, *layers):
    return {(x.layer, x.name, x.kind) for x in net.variables() if x.layer in layers}


@pytest.mark.parametrize("step", STEPS)
def test_adapters_batch_norm_type_and_mode_are_kept(plain, step):
    net = trained(plain.with_lora(rank=2).with_batch_norm(XS)).with_dtype(jnp.bfloat16)
    net.train()
    before = jax.tree.map(np.array, jax.tree.leaves(net))
    new = STEPS[step](net)
    assert kinds(new, "first", "second", "dense") == kinds(net, "first", "second", "dense")
    assert not new.use_running_average
    assert new.metadata["norm"] == (0.5,)
    new.eval()
    assert "bf16" in str(jax.make_jaxpr(new)(XS[0]))
    jax.tree.map(lambda x: x.delete(), new)
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(net), before)
    assert not net.use_running_average


@pytest.mark.parametrize("normed", [False, True])
def test_folding_into_a_kernel_leaves_what_its_adapter_learnt_in_the_adapter(plain, normed):
    def without_adapters(net):
        nnx.update(net, jax.tree.map(jnp.zeros_like, nnx.state(net, nnx.LoRAParam)))
        return jax.vmap(net)(XS)

    net = trained((plain.with_batch_norm(XS) if normed else plain).with_lora(rank=2))
    tidy = jaxnn.optimize(net)
    assert "scale" not in tidy.weights
    for switch in (nnx.Module.train, nnx.Module.eval):
        switch(net), switch(tidy)
        assert_close(jax.vmap(tidy)(XS), jax.vmap(net)(XS))
    assert_close(without_adapters(tidy), without_adapters(net))


def test_optimize_leaves_what_training_needs(net, tmp_path):
    net.train()
    assert_close(jax.vmap(jaxnn.optimize(net))(3 * XS), jax.vmap(net)(3 * XS))
    lines = *LAYERS[:2], "MemoryData gain 0 1 g 0=1 1=1 2=16", "BinaryOp mul 2 1 a g y 0=2"
    gained = jaxnn.load(write_model(tmp_path, *lines), seed=0)
    assert "gain" not in jaxnn.optimize(gained).weights
    assert kinds(jaxnn.optimize(gained.with_trainable("gain")), "gain") == {
        ("gain", "data", nnx.Param)
    }


def test_quantize_keeps_adapters_and_says_what_int8_cannot_have(plain):
    net = trained(plain.with_lora("second", rank=2))
    int8 = jaxnn.quantize(net, XS, method="minmax")
    assert kinds(int8, "second") > kinds(net, "second")
    assert_close(jax.vmap(int8)(XS), jax.vmap(net)(XS), 0.05)
    with pytest.warns(UserWarning, match="no longer in bfloat16"):
        jaxnn.quantize(net.with_dtype(jnp.bfloat16), XS, method="minmax")(XS[0])
    with pytest.warns(UserWarning, match="BatchNorm of 'first', 'second' folded in"):
        jaxnn.quantize(net.with_batch_norm(XS), XS, method="minmax")


def test_distilling_a_net_with_lora_trains_the_adapters_alone(plain, tmp_path):
    net = plain.with_lora(rank=2)
    teacher = trained(plain.with_lora(rank=2))
    tuned = jaxnn.distill(net, teacher, XS[:7], steps=10, batch_size=7, progress=False)
    assert tuned.weights["dense"]["weight_lora_b"][...].any()
    frozen = (nnx.state(each, nnx.Not(nnx.LoRAParam)) for each in (tuned, net))
    jax.tree.map(np.testing.assert_array_equal, *frozen)


def test_a_part_that_starts_within_the_net_claims_no_preprocessing(plain):
    assert "norm" in plain.cut("logits").metadata
    assert "norm" not in plain.cut("prob", "c").metadata


@pytest.mark.filterwarnings("ignore:.*pruned in floats")
@pytest.mark.parametrize("step", ["dequantized", "prune", "bake"])
def test_the_scaling_that_an_int8_input_implied_is_kept(plain, step, jaxnn_command):
    photos = np.random.default_rng(0).integers(256, size=(8, 8, 8, 3), dtype=np.uint8)
    xs = np.float32(photos[:, None] / 255)
    jaxnn.save(plain.without_softmax(), "float.tflite")
    graph, weights = unpack(jaxnn.load("float.tflite"))
    bare = jaxnn.Net(replace(graph, metadata=(), origin=None), weights)
    jaxnn.save(jaxnn.quantize(bare, xs, method="minmax", io_type="int8"), "int8.tflite")
    int8 = jaxnn.load("int8.tflite")
    assert not int8.metadata
    if step == "bake":
        assert not jaxnn_command("convert", "int8.tflite", "new.tflite", "--bake").failed
    else:
        new = int8.dequantized() if step == "dequantized" else jaxnn.prune(int8, xs, flops=1)
        jaxnn.save(new, "new.tflite")
    (actual,) = tasks.Predictor(jaxnn.load("new.tflite"))(photos[0]).outputs
    assert_close(actual.ravel(), int8(xs[0]).ravel(), 0.03)
