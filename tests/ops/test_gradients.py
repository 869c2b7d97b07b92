"""Every layer type under JAX's transformations."""

import os

import jax
import numpy as np
import pytest
from flax import nnx
from jax.test_util import check_jvp, check_vjp

import jaxnn
from jaxnn.ops.ncnn.arithmetic import Binary, Unary
from jaxnn.ops.ncnn.reduction import Operation
from tests.litert import run_litert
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

    return jax.grad(total, argnums=(0, 1))


def is_finite(tree):
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def zeros_like(tree):
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), tree)


def check_derivatives(function, arguments):
    """JAX's `check_grads` in both modes, from one compiled program instead of four."""

    @jax.jit
    def program(xs, tangents, cotangents):
        y, pullback = jax.vjp(function, *xs)
        return function(*xs), jax.jvp(function, xs, tangents), (y, pullback(cotangents))

    # In float64, differences are exact enough to tell a slightly wrong gradient.
    with jax.enable_x64():
        wide = jax.tree.map(lambda x: np.asarray(x, np.float64), arguments)
        zeros = zeros_like(jax.eval_shape(function, *wide))

        def value(*xs):
            return program(xs, wide, zeros)[0]

        def jvp(xs, tangents):
            return program(xs, tangents, zeros)[1]

        def vjp(*xs):
            return program(xs, wide, zeros)[2][0], lambda ys: program(xs, wide, ys)[2][1]

        check_jvp(value, jvp, wide, eps=1e-6)
        check_vjp(value, vjp, wide, eps=1e-6)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", [kind for kind in DRAWERS if kind != "MemoryData"])
def test_a_layer_has_right_and_finite_gradients_and_maps_over_a_batch(kind, seed, tmp_path):
    net, _, feeds = build(kind, seed, tmp_path)
    function, (state, real) = as_function(net, feeds)
    check_derivatives(function, (state, real))

    samples = [feeds, {name: np.flip(x) for name, x in feeds.items()}]
    batch = jax.tree.map(lambda *xs: np.stack(xs), *samples)

    @jax.jit
    def program(net, sample, batch):
        function, arguments = as_function(net, sample)
        mapped = jax.vmap(net)(batch) if batch else {}
        return net(sample), gradient_of(function)(*arguments), mapped

    for factor in (0, 50):
        scaled = {name: x * np.float32(factor) for name, x in real.items()}
        outputs, gradients, _ = program(net, feeds | scaled, batch)
        assert is_finite(gradients) or not is_finite(outputs)

    (first, _, mapped), (second, _, _) = (program(net, sample, batch) for sample in samples)
    for name, ys in mapped.items():
        assert_close(ys, [first[name], second[name]], 1e-5)


FLOAT_OPERATORS = [kind for kind, dtype in tflite_cases.CASES if dtype == "float32"]
ROUNDING = ["FAKE_QUANT"]
"""Their differences are 0 between two steps, and their gradients are meant not to be."""


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ROUNDING)
def test_a_gradient_passes_through_rounding_wherever_litert_does_not_clip(kind, seed, tmp_path):
    model = tflite_cases.draw(kind, "float32", seed)
    net, (x,) = jaxnn.load(path := model.write(tmp_path / "model.tflite")), model.feeds
    (y,) = run_litert(path.read_bytes(), [x])
    options = model.graph.operators[0].builtinOptions
    is_only_rounded = abs(y - x) <= (options.max - options.min) / (2**options.numBits - 1) / 2
    assert 0 < is_only_rounded.mean() < 1
    assert_close(jax.jit(jax.grad(lambda x: net(x).sum()))(x), is_only_rounded)


@pytest.mark.parametrize("kind", [kind for kind in FLOAT_OPERATORS if kind not in ROUNDING])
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
    assert is_finite(jax.jit(gradient_of(function))(state, zeros_like(real)))


@pytest.mark.parametrize(
    "kind",
    ["Softplus", "BNLL", "Mish", "Swish", "Sigmoid", "ELU", "CELU", "SELU", "GELU", "Softmax"],
)
def test_an_activation_and_its_gradient_are_finite_on_huge_inputs(kind, tmp_path):
    net = jaxnn.load(write_model(tmp_path, "Input x 0 1 x", f"{kind} op 1 1 x y"))
    total = jax.jit(jax.value_and_grad(lambda x: net(x).sum()))
    assert is_finite(total(np.float32([-1e6, -200, 200, 1e6])))


def test_stored_data_has_a_gradient_when_it_is_asked_for(tmp_path):
    net, _, _ = build("MemoryData", 0, tmp_path)
    (gradient,) = jax.tree.leaves(jax.grad(lambda net: net().sum())(net))
    assert_close(gradient, np.ones(net().shape))
