"""gemmlowp's rescaling, beside its definition in Python's unbounded integers."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxnn.layers.integer import fixed_point


def rescaled(x, fraction, places):
    product = (x * fraction + 2**30) >> 31
    return (abs(product) + (1 << places >> 1) >> places) * (-1 if product < 0 else 1)


@pytest.mark.parametrize("least", [0, 1])
@pytest.mark.parametrize("held", [np.asarray, jnp.asarray])
def test_rescaling_is_exact_over_all_of_int32(least, held):
    rng = np.random.default_rng(least)
    xs = rng.integers(-(2**31), 2**31, (400, 32)) >> rng.integers(32, size=(400, 32))
    xs[:6] = np.array([-(2**31), 2**31 - 1, -1, 0, 2**16 - 1, -(2**16)])[:, None]
    fractions = np.append(rng.integers(2**30, 2**31, 28), [0, 2**30, 2**31 - 1, 2**30 + 2**16 - 1])
    places = rng.permutation(32).clip(least)
    got = fixed_point.scale(jnp.int32(xs), held(np.int32(fractions)), held(np.int32(-places)))
    rows = [list(map(rescaled, row, fractions.tolist(), places.tolist())) for row in xs.tolist()]
    assert got.tolist() == rows
