"""A table of JAX's transformations and modes against kinds of net, on two devices."""

import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from tests.oracle import assert_close
from tests.test_transformations import nets

KINDS = "ncnn", "ncnn int8", "tflite float32", "tflite int8"


def results(net, xs, call=lambda net, x: net(x)):
    """The outputs for a batch, and the gradients of a loss."""
    structure, params, rest = nnx.split(net, nnx.Param, ...)

    def loss(params):
        ys = jax.vmap(call, (None, 0))(nnx.merge(structure, params, rest), xs)
        return jnp.sin(ys).mean(), ys

    return jax.grad(loss, has_aux=True)(params)[::-1]


def jitted(net, xs, *call):
    return jax.jit(lambda net, xs: results(net, xs, *call))(net, xs)


def sharded_batch(net, xs):
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        ys, gradients = jitted(net, jax.device_put(xs, PartitionSpec("data")))
        assert jax.typeof(ys).sharding.spec[0] == "data"
        return ys, gradients


def sharded_batch_without_a_context(net, xs):
    mesh = jax.make_mesh((2,), ("data",))
    return (jax.vmap(net)(jax.device_put(xs, NamedSharding(mesh, PartitionSpec("data")))),)


def sharded_weights(net, xs):
    def split(x):
        last = "model" if x.shape[-1] % 2 == 0 else None
        return jax.device_put(x, PartitionSpec(*[None] * (x.ndim - 1), last))

    with jax.set_mesh(jax.make_mesh((2,), ("model",))):
        return jitted(jax.tree.map(split, net), xs)


def checkpoint(net, xs):
    return jitted(net, xs, jax.checkpoint(lambda net, x: net(x)))


def x64(net, xs):
    with jax.enable_x64():
        ys, gradients = jitted(net, xs)
        assert ys.dtype == np.float32
        return ys, gradients


def x64_inputs(net, xs):
    with jax.enable_x64():
        return jitted(net, np.float64(xs))


def strict_promotion(net, xs):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        return jitted(net, xs)


def exported(function, xs):
    shape = (*jax.export.symbolic_shape("batch"), *xs.shape[1:])
    program = jax.export.export(jax.jit(function))(jax.ShapeDtypeStruct(shape, xs.dtype))
    call = jax.export.deserialize(program.serialize()).call
    return (np.concatenate([call(xs[:1]), call(xs[1:])]),)


def symbolic_batch(net, xs):
    takes_batches = len(net.input_shapes[0]) == 4
    return exported(lambda xs: net(xs) if takes_batches else jax.vmap(net)(xs), xs)


def symbolic_compiled_batch(net, xs):
    return exported(net.compile(batched=True), xs)


MODES = [
    *(sharded_batch, sharded_batch_without_a_context, sharded_weights, checkpoint),
    *(x64, x64_inputs, strict_promotion, symbolic_batch, symbolic_compiled_batch),
]


def fill_table(folder):
    """For each cell, nothing or what went wrong."""
    table = {}
    for kind, net, xs in nets(folder):
        expected = jitted(net, xs)
        for mode in MODES:
            try:
                found = mode(net, xs)
                for pair in zip(
                    *map(jax.tree.leaves, (found, expected[: len(found)])), strict=True
                ):
                    assert_close(*pair)
                table[f"{kind} {mode.__name__}"] = ""
            except Exception:
                table[f"{kind} {mode.__name__}"] = traceback.format_exc()
    (folder / "table.json").write_text(json.dumps(table), encoding="utf-8")


@pytest.mark.usefixtures("_quick_compiles")
def test_every_kind_of_net_gives_the_same_results_in_every_mode(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "tests.test_modes", tmp_path],
        cwd=Path(__file__).parent.parent,
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"},
        check=True,
    )
    table = json.loads((tmp_path / "table.json").read_bytes())
    assert table == {f"{kind} {mode.__name__}": "" for kind in KINDS for mode in MODES}


if __name__ == "__main__":
    fill_table(Path(sys.argv[1]))
