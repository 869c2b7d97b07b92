import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnn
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


def test_bfloat16_is_close_and_returns_float32(net):
    y = net.compile(dtype=jnp.bfloat16)(X)
    assert y.dtype == jnp.float32
    assert 0 < np.abs(y - net(X)).max() < 0.02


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
