"""Seeded random JAX programs, of the steps that models are made of."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax, nn

from jaxnn import layers

STEPS = []
ACTIVATIONS = [
    *(
        getattr(nn, name)
        for name in [
            "relu",
            "relu6",
            "elu",
            "selu",
            "celu",
            "gelu",
            "silu",
            "mish",
            "softplus",
            "sigmoid",
        ]
    ),
    *(nn.hard_sigmoid, nn.hard_swish, nn.hard_tanh, nn.leaky_relu, nn.log_sigmoid, nn.soft_sign),
    *(nn.sparse_plus, nn.sparse_sigmoid, nn.squareplus, nn.tanh, nn.identity),
    partial(nn.gelu, approximate=False),
    partial(nn.celu, alpha=0.4),
    partial(nn.elu, alpha=0.3),
]


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def pick(self, *options):
        return options[self.int(0, len(options) - 1)]

    def array(self, *shape, terms=1):
        return np.float32(self.rng.standard_normal(shape) / terms**0.5)

    def axis(self, x):
        return self.int(0, x.ndim - 1)

    def axes(self, x):
        return tuple(sorted({self.axis(x) for _ in range(self.int(1, 2))}))


def step(*ranks):
    def register(function):
        STEPS.append((function, ranks or (1, 2, 3, 4)))
        return function

    return register


@step()
@step()
def activation(d, x):
    return d.pick(*ACTIVATIONS)(x)


@step()
def unary(d, x):
    name = d.pick(
        "sin", "cos", "abs", "square", "negative", "exp", "sqrt", "log", "reciprocal", "cube"
    )
    if name == "cube":
        return jnp.tanh(x) ** 3
    return getattr(jnp, name)(abs(x) + 1 if name in ("sqrt", "log", "reciprocal") else jnp.tanh(x))


@step()
def newer_function(d, x):
    """ncnn has these only since 20260526. Each is kept away from its steps and its poles."""
    away = jnp.tanh(x) * 0.4 + d.rng.choice(np.float32([-2.5, -0.5, 0.5, 3.5]), x.shape)
    return d.pick(
        lambda: jnp.sign(away) * x,
        lambda: away % d.pick(1.0, -2.0),
        lambda: jnp.fmod(away, 2),
        lambda: jnp.log1p(abs(x)),
        lambda: d.pick(jnp.expm1, jnp.sinh, jnp.cosh, jnp.atanh)(jnp.tanh(x) * 0.9),
        lambda: jnp.asinh(x),
        lambda: jnp.acosh(abs(x) + 1.5),
    )()


@step()
def masking(d, x):
    mask, low = jnp.tanh(x) + d.rng.choice(np.float32([-2, 2]), x.shape) > 0, d.pick(-1e9, -3e38)
    return d.pick(
        lambda: nn.softmax(jnp.where(mask, x, low), d.axis(x)),
        lambda: nn.sigmoid(x + (1 - mask) * low),
        lambda: x * mask / (abs(x * mask).max(d.axis(x), keepdims=True) + mask + 1e-12),
    )()


@step()
@step()
def with_constant(d, x):
    c = d.array(*(d.pick(1, n) for n in x.shape[d.int(0, x.ndim) :]))
    return d.pick(
        lambda: x + c,
        lambda: c - x,
        lambda: x * c,
        lambda: x / (abs(c) + 1),
        lambda: jnp.maximum(x, c),
        lambda: jnp.where(x < 0, x * c, x),
        lambda: jnp.where(c > 0, x, 0.5),
    )()


@step()
@step()
def branches(d, x):
    y = d.pick(
        jnp.sin(x),
        jnp.flip(x, d.axis(x)),
        x.mean(d.axes(x), keepdims=True),
        x.max(d.axes(x), keepdims=True),
    )
    return d.pick(
        lambda: x + y,
        lambda: 0.5 * y - x,
        lambda: x * nn.sigmoid(y),
        lambda: jnp.minimum(x, y),
        lambda: jnp.where(y > 0.1, x, 2 * y + 1),
    )()


@step(2, 3, 4)
def reduction(d, x):
    function, axes = d.pick(jnp.sum, jnp.mean, jnp.max, jnp.min, jnp.var, nn.logsumexp), d.axes(x)
    return function(x, axes, keepdims=d.pick(True, False) or len(axes) == x.ndim) + 0.5


@step()
def normalization(d, x):
    axis = d.pick(-1, d.axis(x))
    if x.shape[axis] < 4:
        return nn.softmax(x, axis)
    x = x + d.array(*x.shape)  # A deviation near 0 would magnify the rounding.
    y = d.pick(
        nn.softmax,
        nn.log_softmax,
        nn.standardize,
        jnp.cumsum,
        partial(layers.rms_norm, eps=1e-3),
        partial(layers.layer_norm, eps=1e-3),
    )(x, axis)
    return y * d.array(x.shape[-1]) + d.pick(0, d.array(x.shape[-1]))


@step(2, 3, 4)
def transpose(d, x):
    return x.transpose(d.rng.permutation(x.ndim))


@step()
def reshape(d, x):
    shape, rest = [], x.size
    for _ in range(d.int(0, 3)):
        shape.append(d.pick(*(n for n in range(1, 9) if rest % n == 0)))
        rest //= shape[-1]
    return x.reshape(d.rng.permutation([*shape, rest]))


@step()
def slicing(d, x):
    def part(n):
        start = d.int(0, n // 2)
        return d.pick(
            slice(None),
            slice(None),
            slice(start, d.int(start + 1, n), d.pick(1, 1, 2, 3)),
            slice(None, None, -1),
        )

    axis = d.axis(x)
    return d.pick(
        lambda: x[tuple(map(part, x.shape))],
        lambda: jnp.take(x, d.rng.integers(x.shape[axis], size=d.int(1, 7)), axis),
        lambda: jnp.roll(x, 1, axis),
        lambda: x.at[(slice(None),) * axis + (0,)].set(jnp.take(x, -1, axis) * 2),
    )()


@step()
def padding(d, x):
    mode, axes = d.pick("constant", "constant", "reflect", "edge", "symmetric", "wrap"), d.axes(x)
    widths = [(d.int(0, 2), d.int(0, 2)) if axis in axes else (0, 0) for axis in range(x.ndim)]
    return jnp.pad(
        x, widths, mode, **{"constant_values": d.pick(0, 1.5)} if mode == "constant" else {}
    )


@step()
def joining(d, x):
    axis = d.axis(x)
    return d.pick(
        lambda: jnp.concatenate([x, jnp.cos(x), d.array(*x.shape)][: d.int(2, 3)], axis),
        lambda: jnp.stack([x, -x], axis) if x.ndim < 4 else x,
        lambda: jnp.repeat(x, 2, axis),
        lambda: jnp.tile(x, [2 if each == axis else 1 for each in range(x.ndim)]),
    )()


@step()
@step()
def dense(d, x):
    axis, count = d.pick(-1, -1, d.axis(x)), d.int(1, 8)
    y = jnp.tensordot(x, d.array(x.shape[axis], count, terms=x.shape[axis]), (axis, 0))
    return y + d.pick(0, d.array(count))


@step(2, 3, 4)
def product(d, x):
    if d.int(0, 1):
        return x @ jnp.tanh(x.mT) / x.shape[-1] ** 0.5
    mask = d.pick(True, np.tri(x.shape[-2], dtype=bool))
    return nn.softmax(jnp.where(mask, x @ jnp.tanh(x).mT * 0.3, -np.inf)) @ jnp.sin(x)


@step(3, 4)
@step(3, 4)
@step(3, 4)
def convolution(d, x):
    rank, channels = x.ndim - 2, x.shape[-1]
    groups = d.pick(1, 1, channels, *(n for n in (2, 3) if channels % n == 0))
    window = [d.int(1, min(3, n)) for n in x.shape[1:-1]]
    kernel = d.array(
        *window, channels // groups, groups * d.int(1, 3), terms=np.prod(window) * channels / groups
    )
    steps, pads = [d.int(1, 2) for _ in window], [(d.int(0, 2), d.int(0, 2)) for _ in window]
    names = f"N{'HW'[:rank]}C", f"{'HW'[:rank]}IO", f"N{'HW'[:rank]}C"
    convolve = partial(
        lax.conv_general_dilated, dimension_numbers=names, feature_group_count=groups
    )
    y = d.pick(
        lambda: convolve(x, kernel, steps, d.pick("SAME", "VALID", pads)),
        lambda: convolve(x, kernel, [1] * rank, "SAME", rhs_dilation=steps),
        lambda: convolve(x, kernel, [1] * rank, pads, lhs_dilation=steps),
        lambda: (
            lax.conv_transpose(x, kernel, steps, d.pick("SAME", "VALID"), dimension_numbers=names)
            if groups == 1
            else x
        ),
    )()
    return d.pick(y, nn.relu(y + d.array(y.shape[-1])), y * d.array(y.shape[-1]) + 1)


@step(3, 4)
def pooling(d, x):
    window = tuple(d.int(1, min(3, n)) for n in x.shape[1:-1])
    geometry = (
        window,
        tuple(d.int(1, 2) for _ in window),
        d.pick("SAME", "VALID", [(n // 2, n // 2) for n in window]),
    )
    return d.pick(
        nnx.max_pool, nnx.min_pool, nnx.avg_pool, partial(nnx.avg_pool, count_include_pad=False)
    )(x, *geometry)


@step(3, 4)
def resizing(d, x):
    size = [d.pick(n, 2 * n, d.int(2, 9)) for n in x.shape[1:-1]]
    if d.int(0, 2):
        return jax.image.resize(
            x,
            (len(x), *size, x.shape[-1]),
            d.pick("nearest", "linear", "cubic"),
            antialias=d.pick(True, False),
        )
    return jax.vmap(
        partial(
            layers.resize,
            size=size,
            method=d.pick("nearest", "linear", "cubic"),
            align_corners=d.pick(True, False),
        )
    )(x)


@step(4)
def blocks(d, x):
    major = d.pick(True, False)
    if x.shape[-1] % 4 == 0:
        return jax.vmap(
            d.pick(
                partial(layers.depth_to_space, factor=2, channel_major=major),
                partial(layers.shuffle_channels, groups=2),
                partial(layers.group_norm, groups=2, eps=0.1),
            )
        )(x)
    return (
        jax.vmap(partial(layers.space_to_depth, factor=2, channel_major=major))(x)
        if min(x.shape[1:3]) > 1
        else x
    )


@step(2, 3)
def recurrence(d, x):
    kernel = d.array(x.shape[-1], x.shape[-1], terms=x.shape[-1])
    if len(x) > 8:
        return x
    return lax.scan(
        lambda h, row: (jnp.tanh(h @ kernel + row),) * 2,
        jnp.zeros_like(x[0]),
        x,
        reverse=d.pick(True, False),
    )[1]


def program(seed):
    """A function, and an input for it."""
    d = Draw([seed, 0])
    x = d.array(d.pick(1, 1, 1, 2), *(d.int(2, 8) for _ in range(d.pick(1, 2, 3, 3, 3))))

    def function(x):
        d, results = Draw([seed, 1]), []
        for _ in range(d.int(2, 7)):
            x = d.pick(*(each for each, ranks in STEPS if x.ndim in ranks))(d, x)
            results.append(x)
            if x.size > 3000:
                break
        return (x, results[0]) if d.int(0, 3) == 0 else x

    return function, x
