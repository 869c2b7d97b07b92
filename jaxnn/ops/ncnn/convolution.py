"""The convolution types. They differ in rank and in grouping only."""

import math
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
from jax import Array

from jaxnn import layers
from jaxnn.core import Layout, Shape, Weights, WeightSpec
from jaxnn.errors import Error, require
from jaxnn.layers.cpu import winograd
from jaxnn.layers.integer import int8
from jaxnn.layers.linear import row_product
from jaxnn.layers.windows import Sizes, positions, spans
from jaxnn.ops.ncnn import mat
from jaxnn.ops.ncnn.activation import Projection
from jaxnn.ops.ncnn.declaration import Layer, exactly, param, remaining_size
from jaxnn.ops.ncnn.int8 import REQUANTIZING, Calibrated, activation_scale, int8_padding
from jaxnn.ops.ncnn.spatial import Window, Window1D, Window2D, Window3D


class Filter(Window, Projection):
    """What convolutions and deconvolutions share: a kernel and a bias, stored or from inputs."""

    num_output: int = param(0, least=0)
    bias_term: bool = param(5)
    weight_data_size: int = param(6)

    @property
    def groups(self) -> int:
        return getattr(self, "group", 1)

    @property
    def dynamic(self) -> bool:
        return getattr(self, "dynamic_weight", False)

    @property
    def inputs_per_group(self) -> int:
        return remaining_size(self.weight_data_size, self.num_output, *self.window)

    def check(self) -> None:
        super().check()
        if not self.dynamic and self.num_output % self.groups:
            raise Error(f"cannot split {self.num_output} outputs into {self.groups} groups")

    def arity(self) -> range:
        return exactly(2 + self.bias_term if self.dynamic else 1)

    def fan_in(self) -> float:
        """How many products make one output."""
        return self.inputs_per_group * math.prod(self.window)

    def weights(self) -> Iterator[WeightSpec]:
        if self.dynamic:
            return
        shape = (self.num_output, self.inputs_per_group, *self.window)
        yield WeightSpec("weight", shape, self.kernel_axes, tagged=True, fan_in=self.fan_in())
        if self.bias_term:
            yield WeightSpec("bias", (self.num_output,))

    @property
    def kernel_axes(self) -> tuple[int, ...]:
        """From ncnn's `(out, in, *window)` to `(*window, in, out)`."""
        return (*range(2, self.rank + 2), 1, 0)

    def conform(self, x: Shape, *dynamic: Shape) -> Sequence[Shape]:
        if not dynamic:
            return [self.image(x, self.inputs_per_group * self.groups)]
        kernel, *bias = dynamic
        kernel = mat.viewed(kernel, mat.AXES[self.rank + 2])
        outputs = self.outputs_of(kernel)
        require(all(math.prod(b) in (1, outputs) for b in bias), f"needs {outputs} biases")
        return [self.image(x), kernel, *((math.prod(shape),) for shape in bias)]

    def outputs_of(self, kernel: Shape) -> int:
        """For a kernel that is an input."""
        return kernel[0]

    def kernel_from(self, blob: Array) -> Array:
        return Layout.CHANNELS_LAST.convert(blob, Layout.FILE).transpose(self.kernel_axes)


class Grouped(Layer):
    group: int = param(7, 1, least=1)


class Convolving(Filter, Calibrated):
    pad_value: float = param(18)

    @property
    def int8_mode(self) -> int:
        return 0 if self.dynamic else super().int8_mode

    @property
    def suits_winograd(self) -> bool:
        plain = not self.dynamic and self.groups == 1 and {*self.stride, *self.dilation} == {1}
        return plain and self.window == (3, 3)

    @property
    def weight_scales(self) -> int:
        return self.num_output

    def weights(self) -> Iterator[WeightSpec]:
        if self.dynamic:
            return
        kernel, *bias = super().weights()
        kernel = self.with_scales(kernel, self.num_output // self.weight_scales)
        yield from (kernel, *bias, *self.stored_scales(kernel, self.weight_scales))
        if self.int8_mode > REQUANTIZING:
            yield activation_scale("output_scale")

    def convolve(self, x: Array, kernel: Array) -> Array:
        if x.ndim == 1:
            return row_product(x, kernel[0, 0])
        return layers.convolution(
            x,
            kernel,
            stride=self.stride,
            dilation=self.dilation,
            padding=() if self.pad_value else self.padding(x.shape, kernel.shape[:-2]),
            groups=self.groups,
            exact=bool(self.int8_mode),
        )

    def bordered(self, x: Array, window: Sizes) -> Array:
        """Padding by another value than 0 is not linear, and so is no part of `convolve`."""
        if x.ndim == 1 or not self.pad_value:
            return x
        value = int8_padding(self.pad_value) if self.int8_mode else self.pad_value
        return layers.pad(x, self.padding(x.shape, window), value)

    def __call__(
        self, weights: Weights, x: Array, kernel: Array | None = None, bias: Array | None = None
    ) -> Array:
        if self.int8_mode:
            integers = self.bordered(self.quantize_input(weights, x), self.window)
            y = self.int8_product(weights, integers, self.convolve)
        elif "weight" in weights and weights["weight"].ndim < self.rank + 2:  # It is prepared.
            x = layers.pad(x, self.padding(x.shape, self.window), self.pad_value)
            y = winograd.convolution(x[None], weights["weight"])[0]
        else:
            kernel = weights["weight"] if kernel is None else self.kernel_from(kernel)
            y = self.convolve(self.bordered(x, kernel.shape[:-2]), kernel)
        y = self.activate(layers.scale(y, None, weights.get("bias", bias)))
        return int8.quantize(y, weights["output_scale"]) if self.int8_mode > REQUANTIZING else y


class Convolution1D(Window1D, Convolving, index=81):
    """Convolves `(channels, w)`."""

    dynamic_weight: bool = param(19)


class Convolution(Window2D, Convolving, index=6):
    """Convolves `(c, h, w)`. With a 1x1 kernel, it takes a vector as InnerProduct does."""

    int8_scale_term: int = param(8, int8=2)
    dynamic_weight: bool = param(19)

    def conform(self, x: Shape, *dynamic: Shape) -> Sequence[Shape]:
        if not dynamic and self.window == (1, 1) and x == (self.inputs_per_group,):
            return [x]
        return super().conform(x, *dynamic)


class Convolution3D(Window3D, Convolving, index=84):
    """Convolves `(c, d, h, w)`."""


class ConvolutionDepthWise1D(Grouped, Convolution1D, index=83):
    """Convolves each group of the channels of `(channels, w)` on its own."""

    def conform(self, x: Shape, *dynamic: Shape) -> Sequence[Shape]:
        # This type takes its channel count from the input, and leaves surplus weights unread.
        channels = self.image(x)[0]
        if not dynamic and channels in range(0, self.inputs_per_group * self.group, self.group):
            return [self.image(x)]
        return super().conform(x, *dynamic)

    def __call__(self, weights: Weights, x: Array, *dynamic: Array) -> Array:  # type: ignore[override]
        if not dynamic and (inputs := x.shape[-1] // self.group) < self.inputs_per_group:
            read = weights["weight"].T.ravel()[: self.num_output * inputs * self.kernel_w]
            weights = {**weights, "weight": read.reshape(self.num_output, inputs, -1).T}
        return super().__call__(weights, x, *dynamic)


class ConvolutionDepthWise(Grouped, Window2D, Convolving, index=42):
    """Convolves each group of the channels of `(c, h, w)` on its own."""

    int8_scale_term: int = param(8, int8=1)
    dynamic_weight: bool = param(19)

    @property
    def weight_scales(self) -> int:
        return 1 if self.int8_mode % REQUANTIZING == 2 else self.group

    def check(self) -> None:
        super().check()
        if self.int8_mode not in (0, 1, 2, 101, 102):
            raise Error(f"has the int8_scale_term {self.int8_mode}, for which ncnn reads no scales")


class ConvolutionDepthWise3D(Grouped, Convolution3D, index=85):
    """Convolves each group of the channels of `(c, d, h, w)` on its own."""


class DeformableConv2D(Window2D, Filter, index=93):
    """A convolution whose taps are moved by a second input, and weighted by an optional third."""

    def arity(self) -> range:
        return range(2, 4)

    def conform(self, x: Shape, *fields: Shape) -> Sequence[Shape]:
        x = self.image(x, self.inputs_per_group)
        return [x, *(self.image(s, n * math.prod(self.window)) for s, n in zip(fields, (2, 1)))]

    def __call__(self, weights: Weights, x: Array, *fields: Array) -> Array:
        padded = [size + sum(pair) for size, pair in zip(x.shape, self.pads)]
        height, width = positions(padded, spans(self.window, self.dilation), self.stride)
        if any(field.shape[0] < height or field.shape[1] < width for field in fields):
            raise Error(f"needs offsets for {height} x {width} outputs")
        offsets, *mask = (field[:height, :width] for field in fields)
        y = layers.deformable_convolution(
            x,
            offsets,
            weights["weight"],
            weights.get("bias"),
            mask=mask[0] if mask else None,
            stride=self.stride,
            dilation=self.dilation,
            origin=[-before for before, _ in self.pads],
        )
        return self.activate(y)


class _Patches(Window2D):
    def check(self) -> None:
        if min(self.window) < 1:
            raise Error("needs a kernel size")


class Unfold(_Patches, index=96):
    """`(c, h, w)` to a column for each window: `(c * kernel_h * kernel_w, windows)`."""

    pad_value: float = param(18)

    def conform(self, x: Shape) -> Sequence[Shape]:
        return [self.image(x)]

    def __call__(self, weights: Weights, x: Array) -> Array:
        x = layers.pad(x, self.padding(x.shape, self.window), self.pad_value)
        patches = layers.unfold(x, self.window, self.stride, self.dilation)
        return jnp.swapaxes(patches, -1, -2).reshape(math.prod(patches.shape[:2]), -1)


class Fold(_Patches, index=95):
    """Adds Unfold's columns back into `(c, output_h, output_w)`."""

    output_w: int = param(20, least=1)
    output_h: int = param(21, like="output_w", least=1)

    def conform(self, x: Shape) -> Sequence[Shape]:
        return [mat.viewed(x, "hw")]

    def __call__(self, weights: Weights, x: Array) -> Array:
        size = [n + sum(pair) for n, pair in zip(self.per_axis("output"), self.pads)]
        windows = positions(size, spans(self.window, self.dilation), self.stride)
        elements, count = math.prod(self.window), math.prod(windows)
        require(x.size % (elements * count) == 0, f"expects shape (c * {elements}, {count})")
        patches = jnp.swapaxes(x.reshape(*windows, -1, math.prod(self.window)), -1, -2)
        y = layers.fold(patches, size, self.window, self.stride, self.dilation)
        return layers.pad(y, [(-before, -after) for before, after in self.pads])
