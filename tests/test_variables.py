"""Mixed precision, LoRA, training mode, and choosing what trains."""

import copy
import gc
import pickle
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxnn
from jaxnn.core import programs
from tests.oracle import assert_close, compilations, normal, run_ncnn, write_model

pytestmark = pytest.mark.usefixtures("_quick_compiles")
XS = normal(4, 3, 8, 8) + 1


def loss(net, xs):
    return -jnp.log(jax.vmap(net)(xs)[:, 0]).mean()


def train(net, xs=XS, **options):
    return jaxnn.fit(net, [xs], loss, optax.sgd(0.05), epochs=2, progress=False, **options)


@pytest.fixture(params=["param", "tflite"])
def folded(request, tmp_path):
    """A net without BatchNorm in either format, a batch, and a name to save it under."""
    lines = [
        "Input x 0 1 x 0=8 1=8 2=3",
        "Convolution conv 1 1 x a 0=4 1=3 5=1 6=108 9=1",
        "Pooling pool 1 1 a b 0=1 4=1",
        "InnerProduct dense 1 1 b c 0=5 1=1 2=20",
        "Softmax prob 1 1 c prob",
    ]
    jaxnn.save(
        jaxnn.load(write_model(tmp_path, *lines), seed=0), path := tmp_path / f"a.{request.param}"
    )
    return jaxnn.load(path), XS if request.param == "param" else XS.transpose(0, 2, 3, 1), path


def assert_saves(net, xs, path):
    jaxnn.save(net, path)
    assert_close(jax.vmap(jaxnn.load(path))(xs), jax.vmap(net)(xs))
    assert jaxnn.verify(path).passed


def test_bfloat16_is_only_what_the_net_computes_in(folded):
    net, xs, _ = folded
    half = net.with_dtype(jnp.bfloat16)
    ours, theirs = jax.vmap(half)(xs), jax.vmap(net)(xs)
    assert 0 < abs(ours - theirs).max() < 0.03
    assert "bf16" in str(jax.make_jaxpr(half.without_softmax())(xs[0]))
    arrays = ours, half.compile()(xs[0]), half, nnx.grad(loss)(half, xs)
    assert {x.dtype for x in jax.tree.leaves(arrays)} == {np.dtype("float32")}


@pytest.mark.parametrize("name", ["a.param", "a.tflite"])
def test_gradients_in_bfloat16_are_summed_in_float32(name, tmp_path):
    lines = [
        "Input x 0 1 x 0=48 1=48 2=4",
        "InstanceNorm instance 1 1 x a 0=4 1=1e-5",
        "Convolution conv 1 1 a b 0=8 1=3 5=1 6=288",
        "BatchNorm norm 1 1 b c 0=8 1=1e-5",
        "PReLU prelu 1 1 c d 0=8",
        "ConvolutionDepthWise deep 1 1 d e 0=8 1=3 5=1 6=72 7=8",
        "MemoryData gain 0 1 gain 0=1 1=1 2=8",
        "BinaryOp mul 2 1 e gain f 0=2",
        "Scale scale 1 1 f g 0=8 1=1",
        "Deconvolution up 1 1 g h 0=4 1=2 3=2 5=1 6=128",
        "Reshape rows 1 1 h i 0=4 1=-1",
        "InnerProduct dense 1 1 i y 0=3 1=1 2=12",
    ]
    jaxnn.save(jaxnn.load(write_model(tmp_path, *lines), seed=0), path := tmp_path / name)
    net = jaxnn.load(path)
    net = net.with_trainable("gain") if "gain" in net.weights else net
    xs = normal(4, *net.input_shapes[0]) + 1
    gradient = nnx.jit(nnx.grad(lambda net: jnp.square(jax.vmap(net)(xs) - 3).mean()))
    ours, theirs = (jax.tree.leaves(gradient(each)) for each in (net.with_dtype(jnp.bfloat16), net))
    for half, full in zip(ours, theirs, strict=True):
        assert jnp.linalg.norm(half - full) < 0.02 * jnp.linalg.norm(full)


def test_fit_computes_in_the_given_type_and_leaves_the_net_in_float32(net):
    in_half, in_full = train(half := nnx.clone(net), dtype=jnp.bfloat16), train(net)
    assert in_half.losses != in_full.losses
    assert_close(in_half.losses, in_full.losses, 0.02)
    assert "bf16" not in str(jax.make_jaxpr(half)(XS[0]))


def test_a_type_that_a_net_cannot_compute_in_is_refused(net):
    with pytest.raises(jaxnn.Error, match="float type"):
        net.with_dtype("tiny")
    with pytest.raises(jaxnn.Error, match="dequantized"):
        jaxnn.quantize(net, XS, method="minmax").with_dtype(jnp.bfloat16)


def test_lora_trains_only_adapters_and_merges_into_the_files_layers(folded):
    net, xs, path = folded
    adapted = net.with_lora(rank=2)
    assert_close(jax.vmap(adapted)(xs), jax.vmap(net)(xs), 1e-6)
    history = train(adapted, xs, trainable=nnx.LoRAParam)
    assert history.losses[1] < history.losses[0]
    merged = adapted.merged()
    assert jax.tree.structure(merged) == jax.tree.structure(net)
    for layer, own in net.weights.items():
        np.testing.assert_array_equal(adapted.weights[layer]["weight"][...], own["weight"][...])
        change = merged.weights[layer]["weight"][...] - own["weight"][...]
        assert np.linalg.matrix_rank(change.reshape(-1, change.shape[-1]), 1e-5) in (1, 2)
    assert_saves(adapted, xs, path)


@pytest.mark.parametrize("name", ["a.param", "a.tflite"])
def test_a_small_adapter_runs_beside_its_kernel(name, tmp_path):
    lines = [
        "Input x 0 1 x 0=5 1=5 2=12",
        "Convolution conv 1 1 x a 0=80 1=3 3=2 4=1 5=1 6=8640 9=1",
        "Reshape rows 1 1 a b 0=240 1=3",
        "Gemm gemm 1 1 b c 3=1 5=1 6=1 8=24 9=240 10=4",
        "InnerProduct dense 1 1 c y 0=28 1=1 2=672 9=1",
    ]
    jaxnn.save(jaxnn.load(write_model(tmp_path, *lines), seed=0), path := tmp_path / name)
    graph, adapters, rest = nnx.split(jaxnn.load(path).with_lora(rank=1), nnx.LoRAParam, ...)
    adapters = jax.tree.map(lambda x: x + normal(*x.shape) / 9, adapters)
    x = normal(*nnx.merge(graph, adapters, rest).input_shapes[0])

    def total(adapters, step=lambda net: net):
        return jnp.square(step(nnx.merge(graph, adapters, rest))(x)).sum()

    gradient = jax.jit(jax.value_and_grad(total), static_argnums=1)
    jax.tree.map(assert_close, gradient(adapters), gradient(adapters, jaxnn.Net.merged))
    net = nnx.merge(graph, adapters, rest)
    assert_close(net.step(net.initial_state(), x)[1], net.merged()(x))
    products = re.findall(r"f32\[([\d,]+)\] = dot_general", str(gradient.trace(adapters).jaxpr))
    assert products
    assert {"108,80", "240,24", "24,28"}.isdisjoint(products)


def test_a_derived_net_keeps_adapters_of_its_own(net):
    adapted = net.with_lora("conv1", "123")
    for part, layers in [(adapted.without_softmax(), 2), (adapted.replace_head(3), 1)]:
        assert len(nnx.state(part, nnx.LoRAParam)["weights"]) == layers
        assert (
            part.weights["conv1"]["weight_lora_b"] is not adapted.weights["conv1"]["weight_lora_b"]
        )
    for call, message in [
        (lambda: net.with_lora("norm"), "no dense"),
        (lambda: net.with_lora(rank=0), "rank"),
        (adapted.with_lora, "already"),
    ]:
        with pytest.raises(jaxnn.Error, match=message):
            call()


CALLS = {
    "vmap": lambda net, xs: jax.vmap(net)(xs),
    "vmap within jit": nnx.jit(lambda net, xs: jax.vmap(net)(xs)),
    "a batch": lambda net, xs: net(jaxnn.Batch(xs)),
    "nnx.vmap": nnx.vmap(lambda net, x: net(x), in_axes=(None, 0)),
}


@pytest.mark.parametrize("call", CALLS)
def test_training_mode_normalises_and_updates_as_flax_does(call, net):
    xs, norm = jax.vmap(net.cut("conv1"))(XS), net.cut("norm")
    theirs = nnx.BatchNorm(4, axis=1, momentum=0.9, rngs=nnx.Rngs(0))
    for name, variable in norm.weights["norm"].items():
        getattr(theirs, name).set_value(variable[...])
    norm.train()
    assert_close(CALLS[call](norm, XS), theirs(xs))
    for name in ("mean", "var"):
        assert_close(norm.weights["norm"][name][...], getattr(theirs, name)[...])
    norm.eval()
    assert_close(jax.vmap(norm)(XS), theirs(xs, use_running_average=True))


def test_the_gradient_passes_through_the_batchs_statistics(net):
    def expected(xs):
        own = net.weights["norm"]
        normed = jax.nn.standardize(xs, (0, 2, 3), epsilon=1e-5)
        return jnp.sin(normed * own["scale"][:, None, None] + own["bias"][:, None, None]).sum()

    norm, xs = nnx.view(net.cut("norm", "conv1"), use_running_average=False), normal(3, 4, 2, 2)
    ours = nnx.grad(lambda net, xs: jnp.sin(jax.vmap(net)(xs)).sum(), argnums=1)(norm, xs)
    assert_close(ours, jax.grad(expected)(xs))


def test_statistics_that_would_be_lost_are_refused(net):
    net.train()
    with pytest.raises(jaxnn.Error, match="pass the net to it as an argument"):
        jax.jit(lambda xs: jax.vmap(net)(xs))(XS)


def test_batch_norm_is_put_back_trained_and_folded_away_again(folded):
    net, xs, path = folded
    normed = net.with_batch_norm(xs)
    start = jax.tree.leaves(nnx.state(normed, nnx.BatchStat))
    assert len(start) == 2
    assert_close(jax.vmap(normed)(xs), jax.vmap(net)(xs))
    normed.train()
    assert_close(jax.vmap(normed)(xs), jax.vmap(net)(xs))  # These are the stored statistics.
    assert_close(jax.vmap(normed)(3 * xs), jax.vmap(net)(xs), 1e-3)
    whole, chunked = (
        train(each, xs, chunked=each is normed) for each in (nnx.clone(normed), normed)
    )
    assert whole.losses == chunked.losses
    assert abs(jax.tree.leaves(nnx.state(normed, nnx.BatchStat))[0] - start[0]).max() > 0.01
    normed.eval()
    assert_saves(normed, xs, path)


def test_a_constant_is_listed_with_its_reason_and_can_be_trained(tmp_path):
    lines = "Input x 0 1 x", "MemoryData <b>anchors 0 1 a 0=3", "BinaryOp add 2 1 x a y"
    net = jaxnn.load(path := write_model(tmp_path, *lines), seed=0)
    (entry,) = net.variables()
    assert not entry.trains
    assert "anchors" in entry.reason
    assert "<b>" not in net.variables()._repr_html_()
    trained = net.with_trainable("<b>anchors").cut("y")
    assert trained.variables()[0].trains
    x = np.zeros((1, 3), np.float32)
    jaxnn.fit(trained, [x], lambda net, xs: net(xs[0]).sum(), optax.sgd(1.0), progress=False)
    jaxnn.save(trained, path)
    assert_close(run_ncnn(path, {"x": x[0]}, ["y"])[0], net(x[0]) - 1)


def test_a_copied_or_pickled_net_runs(net):
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert_close(twin(XS[0]), net(XS[0]), 0)


def test_programs_are_bounded_and_go_with_their_net(tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "MOST_PROGRAMS", 2)
    net = jaxnn.load(write_model(tmp_path, "Input x 0 1 x", "TanH y 1 1 x y"))
    client = jax.devices()[0].client
    gc.collect()
    before, graph = len(client.live_executables()), weakref.ref(net.graph)
    for size in range(1, 6):
        net(np.ones(size, np.float32))
    gc.collect()
    assert len(client.live_executables()) == before + 2
    del net
    gc.collect()
    assert len(client.live_executables()) == before
    assert graph() is None


def test_vmap_and_grad_without_jit_compile_the_net_once(net):
    def total(net, xs):
        return jax.vmap(net)(xs)[0, 0]

    with compilations() as first:
        nnx.grad(total)(net, XS)
    with compilations() as again:
        nnx.grad(total)(net, XS + 1)
    assert len(first) < len(net.graph.nodes)
    assert not again
