"""Under JAX's transformations, the CPU forms give the gradients of the `lax` definitions."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import Mesh, PartitionSpec

import jaxnn
from jaxnn.layers import cpu
from tests.loaders.tflite_models import classifier
from tests.ops import configurations, tflite_cases
from tests.oracle import assert_close, normal, write_model

pytestmark = pytest.mark.usefixtures("_quick_compiles")

WHOLE, SPLIT = PartitionSpec(), PartitionSpec("i")
LAYERS = [
    "Input x 0 1 x 0=8 1=8 2=3",
    "Convolution photo 1 1 x a 0=32 1=3 4=1 5=1 6=864 9=1",
    "Convolution wide 1 1 a b 0=32 1=3 4=1 5=1 6=9216 9=3 -23310=2,0.0,6.0",
    "ConvolutionDepthWise depthwise 1 1 b c 0=32 1=3 3=2 4=1 6=288 7=32",
    "Pooling pool 1 1 c d 0=0 1=2 2=2",
    "Deconvolution up 1 1 d e 0=4 1=2 3=2 6=512",
    "Reshape rows 1 1 e f 0=16 1=4",
    "LSTM lstm 1 1 f y 0=3 1=192",
]


def nets(folder):
    """Each kind of net, and a batch for it."""
    ncnn = jaxnn.load(write_model(folder, *LAYERS), seed=0)
    yield "ncnn", ncnn, normal(4, 3, 8, 8)
    yield (
        "ncnn int8",
        jaxnn.quantize(ncnn.cut("d"), normal(4, 3, 8, 8), method="kl"),
        normal(4, 3, 8, 8),
    )
    for dtype in ("float32", "int8"):
        net = jaxnn.load(classifier(dtype).write(folder / "a.tflite")).without_softmax()
        yield f"tflite {dtype}", net, normal(4, 4, 4, 3)


def transformations(net):
    """Ways to the gradient of one mean loss, by the parameters and from a batch."""
    structure, params, rest = nnx.split(net, nnx.Param, ...)

    def of_sample(params, x):
        return jnp.sin(nnx.merge(structure, params, rest)(x)).mean()

    def loss(params, xs, of_sample=of_sample):
        return jax.vmap(of_sample, (None, 0))(params, xs).mean()

    def sharded(function, **options):
        mesh = Mesh(jax.devices(), "i")
        return jax.shard_map(
            function, mesh=mesh, in_specs=(WHOLE, SPLIT), out_specs=WHOLE, **options
        )

    def averaged(function):
        return lambda *arguments: jax.lax.pmean(function(*arguments), "i")

    def per_sample(params, xs):
        each = jax.vmap(jax.grad(of_sample), (None, 0))(params, xs)
        return jax.tree.map(lambda x: x.mean(0), each)

    def through_jvp(function):
        """The gradient of a directional derivative by its direction."""
        return lambda params, xs: jax.grad(
            lambda direction: jax.jvp(lambda p: function(p, xs), (params,), (direction,))[1]
        )(params)

    rematerialised = partial(loss, of_sample=jax.checkpoint(of_sample))
    return params, {
        "grad": jax.grad(loss),
        "shard_map of grad": sharded(jax.grad(averaged(loss))),
        "grad of shard_map": jax.grad(sharded(averaged(loss))),
        "unchecked shard_map": sharded(averaged(jax.grad(loss)), check_vma=False),
        "vmap of grad": per_sample,
        "shard_map of jvp of checkpoint": sharded(through_jvp(averaged(rematerialised))),
    }


def compare_on_every_device(folder):
    for kind, net, xs in nets(folder):
        params, ways = transformations(net)
        with cpu.disabled():
            expected = jax.jit(ways["grad"])(params, xs)
        jax.clear_caches()
        for name, way in ways.items():
            print(kind, name)
            gradients = jax.jit(way)(params, xs)
            for ours, theirs in zip(*map(jax.tree.leaves, (gradients, expected)), strict=True):
                assert abs(theirs).max() > 0
                assert_close(ours, theirs)


def test_every_kind_of_net_has_the_definitions_gradients_on_two_devices(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "tests.test_transformations", tmp_path],
        cwd=Path(__file__).parent.parent,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"},
        check=True,
    )


def assert_varies_under_shard_map(net, feeds):
    """Lowers the gradient. A result that lost its varying axis would not be summed over devices.

    It does so in JAX's strictest modes, in which a layer's types must still agree.
    """
    structure, state = nnx.split(net)

    def loss(state, batch):
        ys = nnx.merge(structure, state)(jax.tree.map(lambda x: x[0], batch))
        total = sum(y.real.astype(jnp.float32).sum() for y in ys.values())
        assert jax.typeof(total).manual_axis_type.varying == {"i"}
        return jax.lax.pmean(total, "i")

    function = jax.shard_map(
        jax.value_and_grad(loss, (0, 1), allow_int=True),
        mesh=Mesh(jax.devices()[:1], "i"),
        in_specs=(WHOLE, SPLIT),
        out_specs=(WHOLE, (WHOLE, SPLIT)),
    )
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        jax.jit(function).lower(state, jax.tree.map(lambda x: x[None], feeds))


@pytest.mark.parametrize("kind", sorted({*configurations.DRAWERS} - {"MemoryData", "PriorBox"}))
def test_an_ncnn_layer_keeps_its_varying_axes(kind, tmp_path):
    net, _, feeds = configurations.build(kind, 0, tmp_path)
    if feeds:  # A Gemm may have nothing but stored factors.
        assert_varies_under_shard_map(net, feeds)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (k, dtype)
        for k, dtype in tflite_cases.CASES
        if dtype in ("float32", "int8") and k not in ("SHAPE", "RANK", "RANGE")  # No values go in.
    ],
)
def test_a_tflite_operator_keeps_its_varying_axes(kind, dtype, tmp_path):
    model = tflite_cases.draw(kind, dtype, 0)
    net = jaxnn.load(model.write(tmp_path / "a.tflite"))
    assert_varies_under_shard_map(net, dict(zip(net.inputs, model.feeds)))


if __name__ == "__main__":
    compare_on_every_device(Path(sys.argv[1]))
