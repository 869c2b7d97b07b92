"""Activation functions, as layers and fused into other layers."""

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn import layers
from jaxnn.core import AxisOp, Layout, Shape, Weights, WeightSpec
from jaxnn.errors import Error
from jaxnn.layers.activation import clip
from jaxnn.layers.arithmetic import widened
from jaxnn.ops.ncnn import mat
from jaxnn.ops.ncnn.declaration import Floats, Layer, param

FLOAT_MAX = float(np.finfo(np.float32).max)


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    LEAKY_RELU = 2
    CLIP = 3
    SIGMOID = 4
    MISH = 5
    HARD_SWISH = 6


# Each function, and how many parameters it takes.
_FUSED: dict[Activation, tuple[Callable[..., Array], int]] = {
    Activation.NONE: (lambda x: x, 0),
    Activation.RELU: (layers.relu, 0),
    Activation.LEAKY_RELU: (layers.relu, 1),
    Activation.CLIP: (clip, 2),
    Activation.SIGMOID: (jax.nn.sigmoid, 0),
    Activation.MISH: (jax.nn.mish, 0),
    Activation.HARD_SWISH: (layers.hard_swish, 2),
}


class Activated(Layer):
    """A layer that ends in a fused activation."""

    activation_type: Activation = param(9)
    activation_params: Floats = param(10, ())

    def check(self) -> None:
        _, count = _FUSED[self.activation_type]
        if len(self.activation_params) < count:
            raise Error(f"needs {count} activation_params for {self.activation_type.name}")

    @property
    def used_activation_params(self) -> Floats:
        return self.activation_params[: _FUSED[self.activation_type][1]]

    def activate(self, x: Array) -> Array:
        return _FUSED[self.activation_type][0](x, *self.used_activation_params)


class Projection(Activated):
    """A layer whose stored kernel makes each output from all inputs, so that it can be a head."""

    num_output: int
    weight_data_size: int


class Pointwise(Layer):
    """A function of each number on its own."""

    needs = None


class ReLU(Pointwise, index=26):
    """A rectifier, leaky where `slope` is not 0."""

    slope: float = param(0)

    def __call__(self, weights: Weights, x: Array) -> Array:
        return layers.relu(x, self.slope)


class PReLU(Pointwise, index=23):
    """A leaky rectifier with one stored slope, or one for each channel."""

    needs = Layout.CHANNELS_LAST  # type: ignore[assignment]

    num_slope: int = param(0)

    def weights(self) -> Iterator[WeightSpec]:
        yield WeightSpec("slope", (self.num_slope,), mean=0.25, std=0.05)

    def conform(self, x: Shape) -> Sequence[Shape]:
        return [mat.with_channels(x, self.num_slope) if self.num_slope > 1 else x]

    @widened
    def __call__(self, weights: Weights, x: Array) -> Array:
        return layers.relu(x, weights["slope"])


class Clip(Pointwise, index=54):
    """Holds each number between two bounds."""

    min: float = param(0, -FLOAT_MAX)
    max: float = param(1, FLOAT_MAX)

    def __call__(self, weights: Weights, x: Array) -> Array:
        return clip(x, self.min, self.max)


class ELU(Pointwise, index=11):
    """`alpha * (exp(x) - 1)` below zero."""

    alpha: float = param(0, 0.1)

    def __call__(self, weights: Weights, x: Array) -> Array:
        return jax.nn.elu(x, self.alpha)


class CELU(Pointwise, index=102):
    """`alpha * (exp(x / alpha) - 1)` below zero."""

    alpha: float = param(0, 1.0)

    def __call__(self, weights: Weights, x: Array) -> Array:
        return jnp.where(x < 0, self.alpha * jnp.expm1(jnp.where(x < 0, x, 0) / self.alpha), x)


class SELU(Pointwise, index=66):
    """A scaled ELU."""

    alpha: float = param(0, 1.67326324)
    lambd: float = param(1, 1.050700987)

    def __call__(self, weights: Weights, x: Array) -> Array:
        return self.lambd * jax.nn.elu(x, self.alpha)


class GELU(Pointwise, index=80):
    """The Gaussian error linear unit, exact or approximated with tanh."""

    fast_gelu: bool = param(0)

    def __call__(self, weights: Weights, x: Array) -> Array:
        return jax.nn.gelu(x, approximate=self.fast_gelu)


class Swish(Pointwise, index=73):
    """`x * sigmoid(x)`."""

    def __call__(self, weights: Weights, x: Array) -> Array:
        return jax.nn.silu(x)


class HardSwish(Pointwise, index=67):
    """`x * clip(alpha * x + beta, 0, 1)`."""

    alpha: float = param(0, 0.2)
    beta: float = param(1, 0.5)

    def __call__(self, weights: Weights, x: Array) -> Array:
        return layers.hard_swish(x, self.alpha, self.beta)


class Mish(Pointwise, index=71):
    """`x * tanh(softplus(x))`."""

    def __call__(self, weights: Weights, x: Array) -> Array:
        return jax.nn.mish(x)


class Softplus(Pointwise, index=77):
    """`log(1 + exp(x))`."""

    def __call__(self, weights: Weights, x: Array) -> Array:
        return jax.nn.softplus(x)


class BNLL(Softplus, index=4):
    """Caffe's name for Softplus."""


class Sigmoid(Pointwise, index=30):
    """`1 / (1 + exp(-x))`."""

    def __call__(self, weights: Weights, x: Array) -> Array:
        return jax.nn.sigmoid(x)


class HardSigmoid(Pointwise, index=65):
    """`clip(alpha * x + beta, 0, 1)`."""

    alpha: float = param(0, 0.2)
    beta: float = param(1, 0.5)

    def __call__(self, weights: Weights, x: Array) -> Array:
        return layers.hard_sigmoid(x, self.alpha, self.beta)


class TanH(Pointwise, index=35):
    """The hyperbolic tangent."""

    def __call__(self, weights: Weights, x: Array) -> Array:
        return jnp.tanh(x)


class Threshold(Pointwise, index=36):
    """1 above the threshold, and 0 elsewhere."""

    threshold: float = param(0)

    def __call__(self, weights: Weights, x: Array) -> Array:
        return (x > self.threshold).astype(x.dtype)


class Shrink(Pointwise, index=103):
    """0 within `lambd` of zero; beyond that, moved toward zero by `bias`."""

    bias: float = param(0)
    lambd: float = param(1, 0.5)

    def __call__(self, weights: Weights, x: Array) -> Array:
        return layers.shrink(x, self.lambd, self.bias)


class GLU(Layer, AxisOp, index=94):
    """The first half of an axis times the sigmoid of the second."""

    axis: int = param(0)

    def __call__(self, weights: Weights, x: Array) -> Array:
        axis = self.layout.axis(mat.axis_index(self.axis, x.ndim), x.ndim)
        even = jax.lax.slice_in_dim(x, 0, x.shape[axis] // 2 * 2, axis=axis)
        return jax.nn.glu(even, axis)
