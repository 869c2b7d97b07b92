"""The faster CPU forms equal the `lax` definitions, which a GPU runs."""

import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxnn import layers
from jaxnn.layers import cpu
from jaxnn.layers.cpu import winograd
from tests.oracle import assert_close, normal


def assert_same_in_both_forms(function, *arrays):
    def with_gradients():
        def run(*xs):
            y, pullback = jax.vjp(function, *xs)
            return y, *pullback(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

        return jax.jit(run)(*arrays)

    fast = with_gradients()
    with cpu.disabled():
        defined = with_gradients()
    for actual, expected in zip(fast, defined, strict=True):
        assert_close(actual, expected, 1e-5)


CHANNELS = [
    (1, 3, 4),
    (4, 1, 4),
    (2, 1, 6),
    (2, 3, 4),
    (17, 2, 34),
    (1, 6, 5),
    (17, 10, 17),
    (1, 12, 3),
]
"""Groups, the inputs of each, and outputs."""


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("seed", range(210 if os.environ.get("JAXNN_ALL_CASES") else 16))
def test_convolution(seed, transposed):
    rng = np.random.default_rng(seed)
    rank, (groups, inputs, outputs) = seed % 3 + 1, CHANNELS[seed % len(CHANNELS)]
    window, stride, dilation = rng.integers(1, [[4], [4], [3]], (3, rank)).tolist()
    function, edges = (
        (layers.deconvolution, "crop") if transposed else (layers.convolution, "padding")
    )
    settings = {
        "stride": stride,
        "dilation": dilation,
        edges: rng.integers(-1, 4, (rank, 2)).tolist(),
    }
    assert_same_in_both_forms(
        lambda x, kernel: function(x, kernel, groups=groups, **settings),
        normal(*[7] * rank, groups * inputs),
        normal(*window, inputs, outputs, seed=1),
    )


@pytest.mark.parametrize(("side", "padding"), [(23, 1), (43, [(0, 3), (-1, 2)])])
def test_the_gradients_of_a_wide_convolution_share_winograds_tiles(side, padding):
    convolve = partial(layers.convolution, padding=padding)
    assert_same_in_both_forms(convolve, normal(side, side - 3, 32), normal(3, 3, 32, 40, seed=1))


@pytest.mark.parametrize(
    ("size", "shape", "stride"), [((301,), (90, 1, 1), 2), ((5, 38), (3, 9, 6, 5), (2, 3))]
)
def test_a_wide_window_with_few_outputs(size, shape, stride):
    assert_same_in_both_forms(
        partial(layers.convolution, stride=stride, padding=2),
        normal(*size, shape[-2]),
        normal(*shape, seed=1),
    )


def test_a_deconvolution_that_crops_more_than_its_window_has_the_right_gradient():
    deconvolve = partial(layers.deconvolution, dilation=(1, 2), crop=[(2, 0), (2, 3)], groups=4)
    assert_same_in_both_forms(deconvolve, normal(7, 7, 4), normal(2, 2, 1, 4, seed=1))


@pytest.mark.parametrize("seed", range(200 if os.environ.get("JAXNN_ALL_CASES") else 12))
def test_convolution_of_bytes_is_exact(seed):
    rng = np.random.default_rng(seed)
    window, stride, dilation = rng.integers(1, [[4], [4], [3]], (3, 2)).tolist()
    x = rng.integers(-128, 128, (2, *rng.integers(5, 30, 2), rng.integers(32, 70)), np.int8)
    kernel = rng.integers(-128, 128, (*window, x.shape[-1], rng.integers(1, 40)), np.int8)
    x[0], kernel[..., 0] = -128, -128  # Some instructions for bytes saturate at these.
    settings = {"stride": stride, "dilation": dilation, "padding": seed % 3, "pad_value": seed % 2}

    def convolve(x, kernel):
        return jax.vmap(lambda x: layers.convolution(x, kernel, exact=True, **settings))(x)

    actual = jax.jit(convolve, compiler_options=cpu.compiler_options(narrow=True))(x, kernel)
    with cpu.disabled():
        expected = jax.jit(convolve)(np.int32(x), np.int32(kernel))
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(("groups", "inputs", "outputs"), CHANNELS[:2] + CHANNELS[5:6])
def test_convolution_in_bfloat16_rounds_only_its_result(groups, inputs, outputs):
    def with_gradients(x, kernel):
        y, pullback = jax.vjp(
            lambda *a: layers.convolution(*a, padding=1, groups=groups), x, kernel
        )
        return y, *pullback(jnp.ones_like(y))

    arrays = normal(7, 7, groups * inputs), normal(3, 3, inputs, outputs, seed=1)
    halves = [jnp.asarray(x, jnp.bfloat16) for x in arrays]
    singles = jax.jit(with_gradients)(*(x.astype(jnp.float32) for x in halves))
    for actual, expected in zip(jax.jit(with_gradients)(*halves), singles, strict=True):
        assert actual.dtype == jnp.bfloat16
        assert_close(actual, expected, 2**-8)


@pytest.mark.parametrize("window", [1, 3])
def test_bfloat16_products_round_only_the_factors_and_keep_nan(window):
    x, kernel = normal(6, 7, 32), normal(window, window, 32, 20, seed=1)
    x.view(np.uint32)[0, 0, 0] = 2**31 - 1  # CUDA's NaN, whose bits would carry into the sign.
    convolve = jax.jit(partial(layers.convolution, padding=1))
    with cpu.bfloat16_products():
        actual = convolve(x, kernel)
    rounded = (jnp.asarray(a, jnp.bfloat16).astype(jnp.float32) for a in (x, kernel))
    expected = convolve(*rounded) if cpu.in_use() else convolve(x, kernel)
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    assert_close(np.nan_to_num(actual), np.nan_to_num(expected), 1e-5)


@pytest.mark.parametrize(("groups", "stride"), [(1, 1), (32, 2)])
def test_convolution_under_every_transformation(groups, stride):
    def convolve(x, kernel):
        return jnp.tanh(
            layers.convolution(x, kernel, stride=stride, padding=[(1, 1)] * 2, groups=groups)
        )

    def total(x, kernel):
        return convolve(x, kernel).sum()

    def transformed(xs, kernel):
        return jnp.concatenate(
            [
                y.ravel()
                for y in (
                    jax.vmap(convolve, (1, None))(
                        xs.swapaxes(0, 1), kernel
                    ),  # Enough for Winograd.
                    jax.vmap(convolve, (None, 0))(xs[0], jnp.stack([kernel, -kernel])),
                    jax.vmap(jax.grad(total, 1), (0, None))(xs[:2], kernel),
                    jax.jvp(convolve, (xs[0], kernel), (xs[1], kernel))[1],
                )
            ]
        )

    assert_same_in_both_forms(
        transformed, normal(12, 9, 11, 32), normal(3, 3, 32 // groups, 32) / 20
    )


@pytest.mark.parametrize("pool", [layers.max_pool, layers.average_pool])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_pooling(pool, rank):
    assert_same_in_both_forms(lambda x: pool(x, 3, 2, [(1, 0)] * rank), normal(*[6] * rank, 3))


@pytest.mark.parametrize("seed", range(9))
def test_max_pooling_gives_the_gradient_to_the_first_of_equal_cells(seed):
    rng, rank = np.random.default_rng(seed), seed % 3 + 1
    window, stride = rng.integers(1, 5, (2, rank)).tolist()
    padding = rng.integers(0, 2, (rank, 2)).tolist()
    x = np.round(normal(*rng.integers(4, 9, rank), 2))
    assert_same_in_both_forms(lambda x: layers.max_pool(x, window, stride, padding), x)


@pytest.mark.parametrize("pool", [layers.max_pool, layers.average_pool])
def test_a_large_window_is_pooled_with_the_same_ties(pool):
    x = np.round(normal(13, 15, 2))
    assert_same_in_both_forms(lambda x: pool(x, (5, 7), (1, 2), 2), x)


def test_a_rectifier_and_max_pooling_have_second_derivatives():
    def loss(x, rectify):
        return jnp.sin(layers.max_pool(rectify(x * x - 0.5), 3, 2)).sum()

    x = normal(5, 5, 2)
    curvature = jax.jit(jax.hessian(loss), static_argnums=1)
    assert_same_in_both_forms(jax.grad(lambda x: loss(x, layers.relu)), x)
    assert_close(curvature(x, layers.relu), curvature(x, jax.nn.relu))


@pytest.mark.parametrize("shape", [(3, 3, 3, 4), (3, 3, 3, 40), (5, 4, 3, 4), (7, 7, 3, 4)])
def test_a_kernel_on_a_photo(shape):
    assert_same_in_both_forms(
        lambda x, kernel: layers.convolution(x, kernel, stride=2, padding=[(3, 2)] * 2),
        normal(13, 10, 3),
        normal(*shape, seed=1),
    )


@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.parametrize("size", [(3, 3), (10, 13)])
def test_winograd(tile, size):
    x, kernel = normal(*size, 5), normal(3, 3, 5, 4)
    y = jax.jit(winograd.convolution)(x[None], winograd.transform_kernel(kernel, tile))[0]
    assert_close(y, layers.convolution(x, kernel), 2e-5)


def test_the_definitions_lower_for_cuda_in_full_precision(net):
    with cpu.disabled():
        traced = jax.jit(lambda x: net(x)).trace(normal(3, 9, 7))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("stablehlo.convolution") == 2
    assert "HIGHEST" in text
