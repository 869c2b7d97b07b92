import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.test_util import check_grads

import jaxnn
from tests.oracle import assert_close, normal, open_ncnn, run_ncnn, write_model

pytestmark = pytest.mark.usefixtures("_quick_compiles")

X = normal(3, 8, 8)


def test_a_net_describes_itself(net):
    assert (net.inputs, net.outputs, net.input_shapes) == (("data",), ("prob",), ((3, 8, 8),))
    assert net.metadata == {}
    assert "'data' -> 'prob', 10 layers, 189 weights" in repr(net)


def test_kernels_are_in_flax_order_and_statistics_are_not_parameters(net):
    assert net.weights["conv1"]["weight"].shape == (3, 3, 3, 4)
    assert net.weights["123"]["weight"].shape == (4, 5)
    trainable = {name: isinstance(w, nnx.Param) for name, w in net.weights["norm"].items()}
    assert trainable == {"scale": True, "mean": False, "var": False, "bias": True}


@pytest.mark.parametrize(
    "x", [X, normal(3, 11, 5), X.astype(np.float64), X.tolist(), np.uint8(X > 0)]
)
def test_any_size_and_any_real_type_gives_what_ncnn_gives(net, model, x):
    assert net(x).dtype == jnp.float32
    assert_close(net(x), *run_ncnn(model, {"data": x}, ["prob"]))


def test_several_outputs_are_a_tuple_and_a_dict_gives_a_dict(net):
    both = net.cut(["prob", "conv1"])
    assert [y.shape for y in both(X)] == [(5,), (4, 8, 8)]
    assert list(both({"data": X})) == ["prob", "conv1"]


def test_extract_goes_from_any_blob_to_any_blob(net, model):
    blobs = net.extract({"data": X}, ["relu", "logits"])
    for actual, expected in zip(blobs.values(), run_ncnn(model, {"data": X}, list(blobs))):
        assert_close(actual, expected)
    assert_close(net.extract({"relu": blobs["relu"]}, "prob")["prob"], net(X))


def test_a_call_sees_the_current_weights_and_a_compiled_function_its_snapshot(net):
    run, before = net.compile(), net(X)
    net.weights["123"]["bias"][...] += jnp.arange(5)
    assert not np.allclose(net(X), before)
    assert_close(run(X), before)


def test_jit_vmap_jvp_and_second_derivatives_work(net):
    assert_close(jax.jit(lambda net, x: net(x))(net, X), net(X))
    assert_close(jax.vmap(net)(np.stack([X, -X])), [net(X), net(-X)])
    first = jax.grad(lambda scale: net(X * scale)[0])
    assert_close(jax.jvp(lambda scale: net(X * scale)[0], (1.0,), (1.0,))[1], first(1.0))
    with jax.enable_x64():
        check_grads(lambda scale: net(np.float64(X) * scale)[0], (1.0,), order=2, eps=1e-6)


def test_training_a_cut_leaves_the_original_until_it_is_updated(net, tmp_path):
    before, logits = net(X), net.cut("logits")
    optimizer = nnx.Optimizer(logits, optax.adam(0.05), wrt=nnx.Param)
    for _ in range(3):
        optimizer.update(logits, nnx.grad(lambda m: -jax.nn.log_softmax(m(X))[2])(logits))
    assert np.array_equal(net(X), before)
    nnx.update(net, nnx.state(logits))
    assert net(X)[2] > before[2]
    jaxnn.save(net, tmp_path / "tuned.param")
    assert_close(net(X), *run_ncnn(tmp_path / "tuned.param", {"data": X}, ["prob"]))


@pytest.mark.parametrize("suffix", [".param", ".param.bin"])
@pytest.mark.parametrize(
    ("outputs", "inputs"),
    [(["dw"], None), (["conv1", "prob"], None), (["prob"], ["relu"]), (["sum"], ["data", "left"])],
)
def test_a_saved_cut_has_the_same_ends_in_ncnn(net, tmp_path, outputs, inputs, suffix):
    part, path = net.cut(outputs, inputs), tmp_path / f"part{suffix}"
    jaxnn.save(part, path)
    reloaded = jaxnn.load(path)
    assert sorted(w.size for w in jax.tree.leaves(reloaded)) == sorted(
        w.size for w in jax.tree.leaves(part)
    )
    values = {name: X if name == "data" else normal(4, 8, 8) for name in part.inputs}
    if suffix == ".param":
        with open_ncnn(path) as theirs:
            assert (set(theirs.input_names()), theirs.output_names()) == (set(values), outputs)
        feeds = values
    else:
        jaxnn.save(part, tmp_path / "part.param")
        feeds = dict(
            zip(reloaded.inputs, map(values.get, jaxnn.load(tmp_path / "part.param").inputs))
        )
    for ours, theirs in zip(
        part(values).values(), run_ncnn(path, feeds, reloaded.outputs), strict=True
    ):
        assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            [normal(8, 8, 3)],
            r"'conv1'.* expects shape \(3, h, w\).*\(8, 8, 3\).*channels-last",
        ),
        ([normal(2, 3, 8, 8)], r"expects shape \(3, h, w\).*\(2, 3, 8, 8\).*looks batched"),
        ([normal(1, 3, 8, 8)], "looks batched"),
        ([normal(2, 8, 8, 3)], "looks batched.*also looks channels-last"),
        ([normal(8, 8)], r"expects shape \(3, h, w\); it got \(8, 8\)\. Given 'data' \(8, 8\)$"),
        ([], r"takes 1 input \('data'\), but got 0"),
        ([X, X], "but got 2"),
        ([{"image": X}], "no input 'image', only 'data'"),
        ([{}], "also needs the input 'data'"),
        (["photo.jpg"], "must hold real numbers, not str"),
        ([None], "must hold real numbers"),
        ([1.0], r"has shape \(\)"),
        ([np.zeros((3, 0, 8))], r"has shape \(3, 0, 8\)"),
    ],
)
def test_a_wrong_input_is_explained(net, arguments, message):
    for run in (net, net.compile()):
        with pytest.raises(jaxnn.Error, match=rf"model\.param: .*{message}"):
            run(*arguments)


def test_a_misspelt_or_missing_blob_is_named(net):
    with pytest.raises(jaxnn.Error, match="no blob 'logit'; similar names: 'logits'"):
        net.extract({"data": X}, ["logit"])
    with pytest.raises(jaxnn.Error, match="also needs the input 'data'"):
        net.cut("prob", "dw")


def test_a_weight_of_the_wrong_shape_is_refused(net, tmp_path):
    net.weights["123"]["bias"] = nnx.Param(jnp.zeros(7))
    with pytest.raises(jaxnn.Error, match=r"bias of layer '123'.*\(5,\).*\(7,\)"):
        jaxnn.save(net, tmp_path / "wrong.param")


def test_an_input_too_small_for_a_window_is_refused(tmp_path):
    path = write_model(tmp_path, "Input x 0 1 x", "Convolution c 1 1 x y 0=1 1=5 6=25")
    with pytest.raises(jaxnn.Error, match="needs a larger input"):
        jaxnn.load(path, seed=0)(normal(1, 3, 9))


def test_the_same_seed_gives_the_same_weights(model):
    a, b, c = (jaxnn.load(model, seed=seed)(X) for seed in (1, 1, 2))
    assert np.array_equal(a, b)
    assert not np.array_equal(a, c)


def test_importing_changes_no_global_state():
    program = (
        "import os, jax, flax.nnx; before = dict(os.environ), dict(jax.config.values);"
        "import jaxnn;"
        "assert before[0] == dict(os.environ) and before[1].items() <= jax.config.values.items()"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_yolos_fixed_dfl_kernel_and_stored_anchors_are_not_parameters(tmp_path):
    lines = ["Input x 0 1 x", "Convolution dfl 1 1 x y 0=1 1=1 6=16", "MemoryData grid 0 1 z 0=2"]
    for kernel, trainable in [(np.arange(16), []), (np.ones(16), ["dfl"])]:
        data = bytes(4) + np.float32([*kernel, 0, 1]).tobytes()
        net = jaxnn.load(write_model(tmp_path, *lines, weights=data)).cut(["y", "z"])
        assert list(nnx.state(net, nnx.Param).get("weights", ())) == trainable


@pytest.mark.parametrize("dtype", [">f4", ">f8", ">i2", np.longdouble])
def test_any_byte_order_or_precision_gives_the_result_of_float32(net, dtype):
    x = np.round(normal(3, 8, 8) * 4)
    for run in (net, net.compile()):
        assert_close(run(x.astype(dtype)), net(x), 1e-6)
    assert jaxnn.verify(net, x.astype(dtype)).passed
