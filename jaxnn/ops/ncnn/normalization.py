"""Normalisation, and the layers that scale and shift each channel."""

import math
from collections.abc import Iterator, Sequence
from enum import IntEnum

import jax.numpy as jnp
from jax import Array

from jaxnn import layers
from jaxnn.core import Layout, Role, Shape, Weights, WeightSpec
from jaxnn.errors import Error
from jaxnn.layers.arithmetic import divide, sqrt, widened
from jaxnn.ops.ncnn import mat
from jaxnn.ops.ncnn.declaration import UNSET, Layer, exactly, param


def _factor(size: int) -> WeightSpec:
    return WeightSpec("scale", (size,), mean=1.0)


def _per_channel(vector: Array, x: Array) -> Array:
    """Lines a vector up with the channels of a blob in file order."""
    return vector.reshape(-1, *[1] * (x.ndim - 1))


class Scale(Layer, index=29):
    """Multiplies each channel by a stored factor or, with a size of -233, by a second input."""

    needs = Layout.CHANNELS_LAST

    scale_data_size: int = param(0)
    bias_term: bool = param(1)

    @property
    def from_input(self) -> bool:
        return self.scale_data_size == UNSET

    def check(self) -> None:
        if self.from_input and self.bias_term:
            raise Error("takes its factors from an input, so it has no bias to add: set 1=0")

    def arity(self) -> range:
        return exactly(1 + self.from_input)

    def weights(self) -> Iterator[WeightSpec]:
        if not self.from_input:
            yield _factor(self.scale_data_size)
            if self.bias_term:
                yield WeightSpec("bias", (self.scale_data_size,))

    def conform(self, x: Shape, factor: Shape | None = None) -> Sequence[Shape]:
        if factor is None:
            return [mat.with_channels(x, self.scale_data_size)]
        return [mat.with_channels(x, math.prod(factor)), x[:1]]

    @widened
    def __call__(self, weights: Weights, x: Array, *factor: Array) -> tuple[Array, ...]:
        # ncnn works in place here, so a second output is the second input.
        return layers.scale(x, weights.get("scale", *factor), weights.get("bias")), *factor


class Bias(Layer, index=3):
    """Adds a stored number to each channel."""

    bias_data_size: int = param(0)

    def weights(self) -> Iterator[WeightSpec]:
        yield WeightSpec("bias", (self.bias_data_size,))

    @widened
    def __call__(self, weights: Weights, x: Array) -> Array:
        return x + _per_channel(_used(weights["bias"], x), x)


def _used(vector: Array, x: Array) -> Array:
    """The entries for the channels of `x`, which has just one if it is a vector or a matrix."""
    if x.ndim > 2:
        mat.with_channels(x.shape, len(vector))
    return vector[: mat.sizes(x.shape)["c"]]


class BatchNorm(Layer, index=2):
    """Normalises each channel with stored statistics or, after `net.train()`, the batch's."""

    needs = Layout.CHANNELS_LAST

    channels: int = param(0)
    eps: float = param(1)

    def weights(self) -> Iterator[WeightSpec]:
        yield _factor(self.channels)
        yield WeightSpec("mean", (self.channels,), role=Role.STATISTIC)
        yield WeightSpec("var", (self.channels,), role=Role.STATISTIC, mean=1.0, std=0.05)
        yield WeightSpec("bias", (self.channels,))

    def conform(self, x: Shape) -> Sequence[Shape]:
        return [mat.with_channels(x, self.channels)]

    @widened
    def __call__(self, weights: Weights, x: Array) -> Array:
        w = weights
        return layers.batch_norm(x, w["mean"], w["var"], w["scale"], w["bias"], self.eps)


class GroupNorm(Layer, index=75):
    """Normalises each group of channels over all positions."""

    needs = Layout.CHANNELS_LAST

    group: int = param(0, 1, least=1)
    channels: int = param(1, least=1)
    eps: float = param(2, 0.001)
    affine: bool = param(3, True)

    def weights(self) -> Iterator[WeightSpec]:
        if self.affine:
            yield from (_factor(self.channels), WeightSpec("bias", (self.channels,)))

    def conform(self, x: Shape) -> Sequence[Shape]:
        return [mat.with_channels(x, self.channels)]

    @widened
    def __call__(self, weights: Weights, x: Array) -> Array:
        y = layers.group_norm(x, self.group, self.eps)
        return layers.scale(y, weights.get("scale"), weights.get("bias"))


class InstanceNorm(Layer, index=53):
    """Normalises each channel over all positions."""

    channels: int = param(0)
    eps: float = param(1, 0.001)
    affine: bool = param(2, True)

    weights = GroupNorm.weights

    @widened
    def __call__(self, weights: Weights, x: Array) -> Array:
        y = layers.layer_norm(x, _position_axes(x), self.eps)
        affine = {name: _per_channel(_used(vector, x), x) for name, vector in weights.items()}
        return layers.scale(y, affine.get("scale"), affine.get("bias"))


def _position_axes(x: Array) -> tuple[int, ...]:
    return tuple(range(x.ndim > 2, x.ndim))


class RMSNorm(Layer, index=104):
    """Scales to a mean square of 1, over the last axes that have `affine_size` elements."""

    affine_size: int = param(0)
    eps: float = param(1, 0.001)
    affine: bool = param(2, True)

    def weights(self) -> Iterator[WeightSpec]:
        if self.affine:
            yield _factor(self.affine_size)

    def normalize(self, rows: Array) -> Array:
        return layers.rms_norm(rows, -1, self.eps)

    @widened
    def __call__(self, weights: Weights, x: Array) -> Array:
        # The first axis is never normalised, unless it is the only one.
        choices = [math.prod(x.shape[axis:]) for axis in range(x.ndim > 1, x.ndim)]
        size = self.affine_size if self.affine_size in choices else choices[0]
        if self.affine and size != self.affine_size:
            raise Error(f"expects last axes of {self.affine_size} elements")
        rows = self.normalize(x.reshape(-1, size))
        return layers.scale(rows, weights.get("scale"), weights.get("bias")).reshape(x.shape)


class LayerNorm(RMSNorm, index=76):
    """Normalises over the last axes that together have `affine_size` elements."""

    def weights(self) -> Iterator[WeightSpec]:
        if self.affine:
            yield from (_factor(self.affine_size), WeightSpec("bias", (self.affine_size,)))

    def normalize(self, rows: Array) -> Array:
        return layers.layer_norm(rows, -1, self.eps)


class MVN(Layer, index=20):
    """Removes the mean of each channel or of all, and optionally divides by the deviation."""

    normalize_variance: bool = param(0)
    across_channels: bool = param(1)
    eps: float = param(2, 0.0001)

    def conform(self, x: Shape) -> Sequence[Shape]:
        return [mat.at_least_3d(x)]

    def __call__(self, weights: Weights, x: Array) -> Array:
        axes = None if self.across_channels else _position_axes(x)
        x = x - x.mean(axes, keepdims=True)
        if not self.normalize_variance:
            return x
        return divide(x, sqrt(jnp.square(x).mean(axes, keepdims=True)) + self.eps)


class EpsMode(IntEnum):
    CAFFE = 0
    PYTORCH = 1
    TENSORFLOW = 2


class Normalize(Layer, index=46):
    """Divides by the L2 norm over the channels, the positions or both, and scales each channel."""

    across_spatial: bool = param(0)
    channel_shared: bool = param(1)
    eps: float = param(2, 0.0001)
    scale_data_size: int = param(3)
    across_channel: bool = param(4, True)
    eps_mode: EpsMode = param(9)

    def weights(self) -> Iterator[WeightSpec]:
        yield _factor(self.scale_data_size)

    @widened
    def __call__(self, weights: Weights, x: Array) -> Array:
        if not (self.across_channel or self.across_spatial):
            return x
        factor = weights["scale"][:1] if self.channel_shared else _used(weights["scale"], x)
        rows = x.reshape(mat.sizes(x.shape)["c"], -1)
        axes = [
            axis for axis, used in enumerate([self.across_channel, self.across_spatial]) if used
        ]
        energy = jnp.square(rows).sum(axes, keepdims=True)
        match self.eps_mode:
            case EpsMode.CAFFE:
                norm = sqrt(energy + self.eps)
            case EpsMode.PYTORCH:
                norm = jnp.maximum(sqrt(energy), self.eps)
            case EpsMode.TENSORFLOW:
                norm = sqrt(jnp.maximum(energy, self.eps))
        return (divide(rows, norm) * factor[:, None]).reshape(x.shape)


class Region(IntEnum):
    ACROSS_CHANNELS = 0
    WITHIN_CHANNEL = 1


class LRN(Layer, index=18):
    """Local response normalisation."""

    region_type: Region = param(0)
    local_size: int = param(1, 5, least=1)
    alpha: float = param(2, 1.0)
    beta: float = param(3, 0.75)
    bias: float = param(4, 1.0)

    def __call__(self, weights: Weights, x: Array) -> Array:
        across = self.region_type is Region.ACROSS_CHANNELS
        image = x.reshape(mat.viewed(x.shape, "chw")).transpose(1, 2, 0)
        y = layers.local_response_norm(
            image, self.local_size, self.alpha, self.beta, self.bias, across_channels=across
        )
        return y.transpose(2, 0, 1).reshape(x.shape)
