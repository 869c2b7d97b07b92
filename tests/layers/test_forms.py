"""The faster CPU forms equal the `lax` definitions, which a GPU runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxnn import layers
from jaxnn.layers import cpu, winograd
from tests.oracle import assert_close, normal


def assert_same_in_both_forms(function, *arrays):
    def with_gradients():
        def run(*xs):
            y, pullback = jax.vjp(function, *xs)
            return y, *pullback(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

        return jax.jit(run)(*arrays)

    fast = with_gradients()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "in_use", lambda: False)
        defined = with_gradients()
    for actual, expected in zip(fast, defined, strict=True):
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_convolution(seed):
    rng = np.random.default_rng(seed)
    rank = seed % 3 + 1
    groups, inputs, outputs = [(1, 3, 4), (4, 1, 4), (2, 1, 6), (2, 3, 4)][seed % 4]
    window, stride, dilation = rng.integers(1, [[4], [3], [3]], (3, rank)).tolist()
    settings = {
        "stride": stride,
        "dilation": dilation,
        "padding": [(1, 2)] * rank,
        "groups": groups,
    }
    assert_same_in_both_forms(
        lambda x, kernel: layers.convolution(x, kernel, **settings),
        normal(*[6] * rank, groups * inputs),
        normal(*window, inputs, outputs, seed=1),
    )


@pytest.mark.parametrize("pool", [layers.max_pool, layers.average_pool])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_pooling(pool, rank):
    assert_same_in_both_forms(lambda x: pool(x, 3, 2, [(1, 0)] * rank), normal(*[6] * rank, 3))


@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.parametrize("size", [(3, 3), (10, 13)])
def test_winograd(tile, size):
    x, kernel = normal(*size, 5), normal(3, 3, 5, 4)
    y = jax.jit(winograd.convolution)(x, winograd.transform_kernel(kernel, tile))
    assert_close(y, layers.convolution(x, kernel), 2e-5)


def test_the_definitions_lower_for_cuda_in_full_precision(net, monkeypatch):
    monkeypatch.setattr(cpu, "in_use", lambda: False)
    traced = jax.jit(lambda x: net(x)).trace(normal(3, 9, 7))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("stablehlo.convolution") == 2
    assert "HIGHEST" in text
