"""The transposed convolution types."""

import math

from jax import Array

from jaxnn import layers
from jaxnn.core import Shape, Weights
from jaxnn.errors import Error, require
from jaxnn.layers.padding import Padding, halves
from jaxnn.layers.windows import Sizes, spans
from jaxnn.ops.ncnn.convolution import Filter, Grouped
from jaxnn.ops.ncnn.declaration import param
from jaxnn.ops.ncnn.spatial import SAME_LOWER, SAME_UPPER, Window1D, Window2D, Window3D


class _Deconvolution(Filter):
    def fan_in(self) -> float:
        return max(super().fan_in() / math.prod(self.stride), self.inputs_per_group)

    def outputs_of(self, kernel: Shape) -> int:
        require(kernel[0] % self.groups == 0, f"needs a kernel for {self.groups} groups")
        return kernel[1] * self.groups

    def kernel_from(self, blob: Array) -> Array:
        # Unlike a stored kernel, one from an input is PyTorch's (in, out / groups, *window).
        *window, outputs, _ = (kernel := super().kernel_from(blob)).shape
        grouped = kernel.reshape(*window, outputs, self.groups, -1).swapaxes(-1, -3)
        return grouped.reshape(*window, -1, self.groups * outputs)

    def crop(self, size: Sizes, window: Sizes) -> Padding:
        """What to remove from the full result, after the output pads have extended it."""
        sides = ("behind", "bottom", "right")[-self.rank :]
        extra = [getattr(self, f"output_pad_{side}") for side in sides]
        wanted = self.per_axis("output")
        if max(self.pad_values) > 0:
            cuts = self.pads
        elif min(wanted) > 0:
            if self.pad_values.isdisjoint({SAME_UPPER, SAME_LOWER}):
                raise Error("has an output size, which needs pads of -233 or -234")
            axes = zip(size, self.stride, spans(window, self.dilation), extra, wanted)
            excess = [(n - 1) * step + span + more - goal for n, step, span, more, goal in axes]
            cuts = [halves(n, extra_first=SAME_UPPER not in self.pad_values) for n in excess]
        else:
            cuts = [(0, 0)] * self.rank
        return [(before, after - more) for (before, after), more in zip(cuts, extra)]

    def __call__(
        self, weights: Weights, x: Array, kernel: Array | None = None, bias: Array | None = None
    ) -> Array:
        kernel = weights["weight"] if kernel is None else self.kernel_from(kernel)
        y = layers.deconvolution(
            x,
            kernel,
            weights.get("bias", bias),
            stride=self.stride,
            dilation=self.dilation,
            crop=self.crop(x.shape, kernel.shape[:-2]),
            groups=self.groups,
        )
        return self.activate(y)


class Deconvolution1D(Window1D, _Deconvolution, index=88):
    """The transposed convolution of `(channels, w)`."""

    output_pad_right: int = param(18)
    output_w: int = param(20)
    dynamic_weight: bool = param(28)


class Deconvolution(Window2D, Deconvolution1D, index=8):
    """The transposed convolution of `(c, h, w)`."""

    output_pad_bottom: int = param(19, like="output_pad_right")
    output_h: int = param(21, like="output_w")


class Deconvolution3D(Window3D, _Deconvolution, index=90):
    """The transposed convolution of `(c, d, h, w)`."""

    output_pad_right: int = param(18)
    output_pad_bottom: int = param(19, like="output_pad_right")
    output_pad_behind: int = param(20, like="output_pad_right")
    output_w: int = param(25)
    output_h: int = param(26, like="output_w")
    output_d: int = param(27, like="output_w")


class DeconvolutionDepthWise1D(Grouped, Deconvolution1D, index=89):
    """Deconvolution1D of each group of the channels on its own."""


class DeconvolutionDepthWise(Grouped, Deconvolution, index=51):
    """Deconvolution of each group of the channels on its own."""


class DeconvolutionDepthWise3D(Grouped, Deconvolution3D, index=91):
    """Deconvolution3D of each group of the channels on its own."""
