"""The types that convert between floats and integers."""

from collections.abc import Iterator

from jax import Array

from jaxnn.core import Layout, Role, Weights, WeightSpec
from jaxnn.layers.integer import int8
from jaxnn.ops.ncnn import mat
from jaxnn.ops.ncnn.activation import Activated, Activation
from jaxnn.ops.ncnn.declaration import Floats, Layer, param
from jaxnn.ops.ncnn.int8 import activation_scale


def _lined_up(vector: Array, x: Array) -> Array:
    """One number for each channel or row. A vector gets the first, however many there are."""
    if x.ndim == 1 or len(vector) == 1:
        return vector[0]
    mat.with_channels(Layout.CHANNELS_LAST.file_shape(x.shape), len(vector))
    return vector


class Quantize(Layer, index=57):
    """Floats to int8, by one scale or by one for each channel."""

    needs = Layout.CHANNELS_LAST

    scale_data_size: int = param(0, 1)

    def weights(self) -> Iterator[WeightSpec]:
        yield activation_scale("scale", self.scale_data_size)

    def __call__(self, weights: Weights, x: Array) -> Array:
        return int8.quantize(x, _lined_up(weights["scale"], x))


def _factor(size: int) -> WeightSpec:
    return WeightSpec("scale", (size,), role=Role.WEIGHT_SCALE, mean=1.0)


def _real(weights: Weights, x: Array) -> Array:
    y = x * _lined_up(weights["scale"], x)
    return y + _lined_up(weights["bias"], x) if "bias" in weights else y


class Dequantize(Layer, index=58):
    """Int32 to floats: `x * scale + bias`."""

    needs = Layout.CHANNELS_LAST

    scale_data_size: int = param(0, 1)
    bias_data_size: int = param(1)

    def weights(self) -> Iterator[WeightSpec]:
        yield _factor(self.scale_data_size)
        if self.bias_data_size:
            yield WeightSpec("bias", (self.bias_data_size,))

    def __call__(self, weights: Weights, x: Array) -> Array:
        return _real(weights, x)


class Requantize(Activated, index=63):
    """Int32 to int8: Dequantize, an activation and Quantize."""

    needs = Layout.CHANNELS_LAST

    scale_in_data_size: int = param(0, 1)
    scale_out_data_size: int = param(1, 1)
    bias_data_size: int = param(2)
    activation_type: Activation = param(3)
    activation_params: Floats = param(4, ())

    def weights(self) -> Iterator[WeightSpec]:
        yield _factor(self.scale_in_data_size)
        yield activation_scale("output_scale", self.scale_out_data_size)
        if self.bias_data_size:
            yield WeightSpec("bias", (self.bias_data_size,))

    def __call__(self, weights: Weights, x: Array) -> Array:
        y = self.activate(_real(weights, x))
        return int8.quantize(y, _lined_up(weights["output_scale"], x))
