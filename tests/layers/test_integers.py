"""A layer function gives for integers what it gives for the same values in float32."""

import jax
import numpy as np
import pytest

from jaxnn import layers
from tests.oracle import assert_close


def calls(x):
    """For each public function, a call with `x` giving an array of any shape."""
    image, rows, kernel = x(4, 4, 4), x(3, 4), x(2, 2, 4, 2)
    is_float = image.dtype == np.float32
    return {
        "adaptive_pool": lambda f: f(image, (3, 3)),
        "attention": lambda f: f(image, image, image, scale=2),
        "average_pool": lambda f: f(image, 2, 1),
        "batch_norm": lambda f: f(image, x(4), x(4), x(4), x(4), 100),
        "convolution": lambda f: f(image, kernel, x(2)),
        "deconvolution": lambda f: f(image, kernel, x(2)),
        "deformable_convolution": lambda f: f(image, x(3, 3, 8) % 2, kernel),
        "dense": lambda f: f(rows, x(4, 2), x(2)),
        "depth_to_space": lambda f: f(image, 2),
        "embed": lambda f: f(np.arange(3), rows, x(4)),
        "fold": lambda f: f(x(3, 3, 4, 2), (4, 4), (2, 2), (1, 1)),
        "grid_sample": lambda f: f(image, np.float32([[0.1, 0.3]])),
        "group_norm": lambda f: f(image, 2, 1e-3),
        "gru": lambda f: f(rows % 2, x(1), x(4, 3) % 2, x(1, 3) % 2, x(4) % 2),
        "hard_sigmoid": lambda f: f(image, 2, -255),
        "hard_swish": lambda f: f(image, 2, -255),
        "inverse_stft": lambda f: abs(f(x(2, 3), x(4), 2)),
        "layer_norm": lambda f: f(image, -1, 1e-3),
        "local_response_norm": lambda f: f(image, 3, 1e-3, 0.75, 1.0),
        "lstm": lambda f: f(rows % 2, (x(1), x(1)), x(4, 4) % 2, x(1, 4) % 2, x(4) % 2),
        "max_pool": lambda f: f(image, 2, 1, [(1, 1)] * 2),
        "pad": lambda f: f(image, [(1, 1)], -0.5),
        "quantized_average_pool": lambda f: f(
            image.astype(np.int32 if is_float else np.uint8), 2, 1
        ),
        "relu": lambda f: f(image, 2),
        "resize": lambda f: f(image, (7, 5)),
        "rms_norm": lambda f: f(image, -1, 1e-3),
        "rnn": lambda f: f(rows % 2, x(1), x(4, 1) % 2, x(1, 1) % 2, x(1) % 2),
        "rotary_embedding": lambda f: f(image, x(4, 2), x(4, 2)),
        "scale": lambda f: f(image, x(4), x(4)),
        "shrink": lambda f: f(image, 2, 250),
        "shuffle_channels": lambda f: f(image, 2),
        "space_to_depth": lambda f: f(image, 2),
        "stft": lambda f: abs(f(x(8), x(4), 2)),
        "unfold": lambda f: f(image, (2, 2), (1, 1)),
    }


@pytest.mark.usefixtures("_quick_compiles")
@pytest.mark.parametrize("name", sorted({*layers.__all__} - {"same_padding"}))
def test_bytes_do_not_wrap_around(name):
    def result(dtype):
        rng = np.random.default_rng(0)
        call = calls(lambda *shape: rng.integers(100, 256, shape).astype(dtype))[name]
        return jax.tree.leaves(jax.jit(lambda: call(getattr(layers, name)))())

    for ours, expected in zip(result(np.uint8), result(np.float32), strict=True):
        assert_close(ours, expected, 1e-5)


def test_the_mean_of_bytes_keeps_its_fraction():
    assert layers.average_pool(np.uint8([[200, 201], [250, 255]])[..., None], 2, 2) == 226.5
