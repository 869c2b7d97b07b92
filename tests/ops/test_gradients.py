"""Every layer type under JAX's transformations."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.test_util import check_grads

import jaxnn
from jaxnn.ops.ncnn.arithmetic import Binary, Unary
from jaxnn.ops.ncnn.reduction import Operation
from tests.ops import tflite_cases
from tests.ops.configurations import DRAWERS, build
from tests.oracle import assert_close, normal, write_model

pytestmark = pytest.mark.usefixtures("_quick_compiles")

SEEDS = range(6 if os.environ.get("JAXNN_ALL_CASES") else 1)


def as_function(net, feeds):
    """The net as a function of its weights and float inputs, and the values of those."""
    structure, state = nnx.split(net)
    real = {name: x for name, x in feeds.items() if x.dtype == np.float32}

    def function(state, real):
        return nnx.merge(structure, state)(feeds | real)

    return function, (state, real)


def gradient_of(function):
    def total(*arguments):
        return sum(y.sum() for y in function(*arguments).values())

    return jax.jit(jax.grad(total, argnums=(0, 1)))


def is_finite(tree):
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def check_derivatives(function, arguments):
    # In float64, differences are exact enough to tell a slightly wrong gradient.
    with jax.enable_x64():
        wide = jax.tree.map(lambda x: np.asarray(x, np.float64), arguments)
        check_grads(function, wide, order=1, modes=("fwd", "rev"), eps=1e-6)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", [kind for kind in DRAWERS if kind != "MemoryData"])
def test_a_layer_has_right_and_finite_gradients_and_maps_over_a_batch(kind, seed, tmp_path):
    net, _, feeds = build(kind, seed, tmp_path)
    function, (state, real) = as_function(net, feeds)
    check_derivatives(function, (state, real))

    gradient = gradient_of(function)
    for factor in (0, 50):
        scaled = jax.tree.map(lambda x, factor=factor: x * np.float32(factor), real)
        assert is_finite(gradient(state, scaled)) or not is_finite(function(state, scaled))

    if feeds:
        samples = [feeds, {name: np.flip(x) for name, x in feeds.items()}]
        mapped = jax.vmap(net)(jax.tree.map(lambda *xs: np.stack(xs), *samples))
        for name, ys in mapped.items():
            assert_close(ys, [net(sample)[name] for sample in samples], 1e-5)


@pytest.mark.parametrize("kind", [kind for kind, dtype in tflite_cases.CASES if dtype == "float32"])
def test_a_tflite_operator_has_the_gradients_of_its_differences(kind, tmp_path):
    model = tflite_cases.draw(kind, "float32", 0)
    net = jaxnn.load(model.write(tmp_path / "model.tflite"))
    # Apart from each other, since a maximum has no derivative where its operands are equal.
    feeds = {
        name: x + normal(*x.shape, seed=index) / 1000 if x.dtype == np.float32 else x
        for index, (name, x) in enumerate(zip(net.inputs, model.feeds))
    }
    function, arguments = as_function(net, feeds)

    def as_floats(*arguments):
        return jax.tree.map(lambda y: y.astype(float), function(*arguments))

    check_derivatives(as_floats, arguments)


MODES = [
    *(f"UnaryOp op 1 1 a y 0={int(mode)}" for mode in Unary),
    *(f"BinaryOp op 2 1 a b y 0={int(mode)}" for mode in Binary),
    *(f"Reduction op 1 1 a y 0={int(mode)}" for mode in Operation),
]


@pytest.mark.parametrize("line", MODES)
def test_each_arithmetic_mode_has_right_gradients_that_stay_finite_at_zero(line, tmp_path):
    net = jaxnn.load(write_model(tmp_path, "Input in 0 2 a b", line)).cut("y")
    start = 1.2 if line == f"UnaryOp op 1 1 a y 0={int(Unary.ACOSH)}" else 0.2
    values = {"a": np.float32([0, 0.33, 0.71]) + start, "b": np.float32([0.87, 0.41, 0.17])}
    function, (state, real) = as_function(net, {name: values[name] for name in net.inputs})
    check_derivatives(function, (state, real))
    assert is_finite(gradient_of(function)(state, jax.tree.map(np.zeros_like, real)))


@pytest.mark.parametrize(
    "kind",
    ["Softplus", "BNLL", "Mish", "Swish", "Sigmoid", "ELU", "CELU", "SELU", "GELU", "Softmax"],
)
def test_an_activation_and_its_gradient_are_finite_on_huge_inputs(kind, tmp_path):
    net = jaxnn.load(write_model(tmp_path, "Input x 0 1 x", f"{kind} op 1 1 x y"))
    assert is_finite(jax.value_and_grad(lambda x: net(x).sum())(jnp.array([-1e6, -200, 200, 1e6])))


def test_stored_data_has_a_gradient_when_it_is_asked_for(tmp_path):
    net, _, _ = build("MemoryData", 0, tmp_path)
    (gradient,) = jax.tree.leaves(jax.grad(lambda net: net().sum())(net))
    assert_close(gradient, np.ones(net().shape))
