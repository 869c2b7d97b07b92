import os
import subprocess
import sys
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnn
from jaxnn.core import disk_cache
from jaxnn.layers import cpu
from tests.oracle import assert_close, normal, run_ncnn, write_model

X = normal(3, 8, 8)


@pytest.mark.parametrize(("count", "size"), [(1, 8), (5, 8), (6, 140), (3, 220)])
def test_a_batch_equals_a_loop_however_it_is_chunked(net, count, size):
    xs = normal(count, 3, size, size)
    assert_close(net.compile(batched=True)(xs), [net(x) for x in xs])


def test_other_outputs_can_be_chosen(net):
    pool, conv = net.compile(outputs=["pool", "conv1"])(X)
    assert_close(pool, net.extract({"data": X}, "pool")["pool"])
    assert conv.shape == (4, 8, 8)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_bfloat16_is_close_and_returns_float32(tmp_path, on_cpu):
    lines = "Input x 0 1 x", "Convolution c 1 1 x y 0=32 1=3 4=1 5=1 6=2304 9=1"
    net, xs = jaxnn.load(write_model(tmp_path, *lines), seed=0), normal(2, 8, 9, 9)
    with nullcontext() if on_cpu else cpu.disabled():
        run = net.compile(dtype=jnp.bfloat16, batched=True)
        ys, gradient = run(xs), jax.grad(lambda xs: jnp.square(run(xs)).sum())(xs)
    assert ys.dtype == jnp.float32
    assert 0 < np.abs(ys - jax.vmap(net)(xs)).max() < 0.01 * ys.max()
    assert_close(gradient, jax.grad(lambda xs: jnp.square(jax.vmap(net)(xs)).sum())(xs), 0.02)


def test_a_compiled_function_works_inside_other_transformations(net):
    run = net.compile()
    assert_close(jax.jit(run)(X), net(X))
    assert_close(jax.jit(lambda: run(X))(), net(X))
    assert_close(jax.vmap(run)(X[None])[0], net(X))
    assert_close(jax.grad(lambda x: run(x)[0])(X), jax.grad(lambda x: net(x)[0])(X))
    assert_close(run(X), net(X))


def test_winograd_layers_agree_with_ncnn_at_every_size(tmp_path):
    line = "Convolution c 1 1 x y 0=32 1=3 4=1 18=0.5 5=1 6=18432 9=1"
    path = write_model(tmp_path, "Input x 0 1 x", line)
    jaxnn.save(jaxnn.load(path, seed=0), path)
    run = jaxnn.load(path).compile()
    for size in [(3, 3), (7, 9), (30, 33)]:
        x = normal(64, *size)
        assert_close(run(x), *run_ncnn(path, {"x": x}, ["y"]))


@pytest.mark.parametrize("format", ["ncnn", "tflite"])
def test_wide_int8_layers_give_the_same_integers_when_compiled(tmp_path, format):
    lines = (
        "Convolution a 1 1 x h 0=40 1=3 4=1 5=1 6=7200 9=1",
        "Convolution b 1 1 h y 0=8 1=1 6=320",
    )
    net = jaxnn.load(write_model(tmp_path, "Input x 0 1 x 0=12 1=12 2=20", *lines), seed=0)
    xs = normal(4, 20, 12, 12) + 1
    if format == "tflite":
        jaxnn.save(net, tmp_path / "model.tflite")
        net = jaxnn.load(tmp_path / "model.tflite")
        xs = xs.reshape(4, *net.input_shapes[0])
    net = jaxnn.quantize(net, xs, method="minmax")
    run = net.compile()
    assert "xi8>" in jax.jit(run).lower(xs[0]).as_text() or jax.default_backend() != "cpu"
    np.testing.assert_array_equal(run(xs[0]), net(xs[0]))
    np.testing.assert_array_equal(net.compile(batched=True)(xs)[1], net(xs[1]))
    assert_close(*(jax.grad(lambda x, f=f: f(x).sum())(xs[0]) for f in (run, net)))


def test_a_kept_program_is_not_used_for_other_weights(net, tmp_path):
    with disk_cache.in_folder(tmp_path / "programs", 2**24):
        for each in (net, jax.tree.map(lambda w: -w, net)):
            assert_close(each.compile()(X), each(X))


def test_inputs_need_one_batch_size(tmp_path):
    net = jaxnn.load(write_model(tmp_path, "Input in 0 2 a b", "BinaryOp add 2 1 a b y"))
    with pytest.raises(jaxnn.Error, match="one batch size"):
        net.compile(batched=True)(normal(2, 3), normal(4, 3))


def test_a_batch_is_spread_over_the_devices(model):
    program = f"""
import jax, jaxnn, numpy as np
net, xs = jaxnn.load({str(model)!r}), np.random.default_rng(0).random((5, 3, 8, 8), np.float32)
run = net.compile(batched=True)
assert len(run(xs[:4]).devices()) == 2
np.testing.assert_allclose(run(xs), jax.vmap(net)(xs), atol=1e-6)
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == 0


@pytest.mark.parametrize("batched", [False, True])
def test_a_compiled_net_is_exported_with_its_weights(net, batched):
    x, run = normal(2, 3, 8, 8) if batched else X, net.compile(batched=batched)
    exported = jax.export.export(jax.jit(run), platforms=("cpu", "cuda"))(x)
    assert "stablehlo.convolution" in exported.mlir_module()
    restored = jax.export.deserialize(exported.serialize())
    assert_close(restored.call(x), jax.vmap(net)(x) if batched else net(x))


@pytest.mark.parametrize("in_int8", [False, True])
def test_a_net_can_be_compiled_within_jit(tmp_path, in_int8):
    lines = "Input x 0 1 x", "Convolution c 1 1 x y 0=32 1=3 4=1 5=1 6=9216 9=1"
    net, x = jaxnn.load(write_model(tmp_path, *lines), seed=0), normal(32, 12, 12)
    net = jaxnn.quantize(net, [x], method="minmax") if in_int8 else net
    assert_close(jax.jit(lambda x: net.compile()(x))(x), net(x))
    assert_close(jax.jit(lambda net: net.compile()(x))(net), net(x))


def test_a_blob_that_two_layers_read_is_computed_once(tmp_path):
    lines = (
        "Input x 0 1 x",
        "ConvolutionDepthWise a 1 1 x a 0=16 1=3 4=1 6=144 7=16",
        "Split s 1 2 a b c",
        "ConvolutionDepthWise d 1 1 b d 0=16 1=3 4=1 6=144 7=16",
        "BinaryOp sum 2 1 c d y",
    )
    net = jaxnn.load(write_model(tmp_path, *lines), seed=0)
    cost = jax.jit(net.compile()).lower(normal(16, 32, 32)).compile().cost_analysis()
    assert cost["flops"] < 2.2 * 18 * 16 * 32 * 32


@pytest.mark.parametrize(("reader", "is_stored"), [("Sigmoid", False), ("Softmax", True)])
def test_elementwise_layers_that_meet_again_share_one_loop(tmp_path, reader, is_stored):
    lines = (
        "Input x 0 1 x",
        "TanH t 1 1 x t",
        "Split s 1 2 t a b",
        f"{reader} r 1 1 a c",
        "BinaryOp m 2 1 b c y 0=2",
    )
    net = jaxnn.load(write_model(tmp_path, *lines))
    text = jax.jit(net).lower(normal(16)).as_text()
    assert ("optimization_barrier" in text) == is_stored
