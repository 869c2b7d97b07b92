"""The parameters that layers with a sliding window share, for one, two and three axes."""

from typing import ClassVar

from jaxnn.core import Layout, Shape
from jaxnn.layers.padding import Padding, same_padding
from jaxnn.layers.windows import Sizes, spans
from jaxnn.ops.ncnn import mat
from jaxnn.ops.ncnn.declaration import Ints, Layer, param

SAME_UPPER = -233
SAME_LOWER = -234

_SIDES = [("pad_front", "pad_behind"), ("pad_top", "pad_bottom"), ("pad_left", "pad_right")]


class Spatial(Layer):
    """Gathers fields such as `kernel_h` and `kernel_w` into tuples, outermost axis first."""

    needs = Layout.CHANNELS_LAST
    rank: ClassVar[int]

    def per_axis(self, prefix: str) -> Ints:
        return tuple(getattr(self, f"{prefix}_{axis}") for axis in "dhw"[-self.rank :])

    @property
    def window(self) -> Ints:
        return self.per_axis("kernel")

    @property
    def stride(self) -> Ints:
        return self.per_axis("stride")

    @property
    def pads(self) -> Padding:
        return [(getattr(self, a), getattr(self, b)) for a, b in _SIDES[-self.rank :]]

    def image(self, shape: Shape, channels: int | None = None) -> Shape:
        """Checks an input's shape, and gives it the layer's rank."""
        names = mat.AXES[self.rank + 1]
        return mat.viewed(shape, names, **({names[0]: channels} if channels else {}))

    def same(self, size: Sizes, span: Sizes, *, lower: bool) -> Padding:
        # In depth, ncnn puts the odd element last even for SAME_LOWER.
        first = (False, lower, lower)[-self.rank :]
        return [
            same_padding(n, extent, step, extra_first=extra_first)
            for n, extent, step, extra_first in zip(size, span, self.stride, first)
        ]


class Window(Spatial):
    """The window of a convolution, which may be dilated."""

    @property
    def dilation(self) -> Ints:
        return self.per_axis("dilation")

    @property
    def pad_values(self) -> set[int]:
        return {elements for pair in self.pads for elements in pair}

    def padding(self, size: Sizes, window: Sizes) -> Padding:
        """The padding of an input. SAME holds only where every side asks for it."""
        if self.pad_values in ({SAME_UPPER}, {SAME_LOWER}):
            span = spans(window, self.dilation)
            return self.same(size, span, lower=SAME_LOWER in self.pad_values)
        return self.pads if max(self.pad_values) > 0 else [(0, 0)] * self.rank


class Window1D(Window):
    rank = 1

    kernel_w: int = param(1, least=0)
    dilation_w: int = param(2, 1, least=1)
    stride_w: int = param(3, 1, least=1)
    pad_left: int = param(4)
    pad_right: int = param(15, like="pad_left")


class Window2D(Window1D):
    rank = 2

    kernel_h: int = param(11, like="kernel_w", least=0)
    dilation_h: int = param(12, like="dilation_w", least=1)
    stride_h: int = param(13, like="stride_w", least=1)
    pad_top: int = param(14, like="pad_left")
    pad_bottom: int = param(16, like="pad_top")


class Window3D(Window2D):
    rank = 3

    kernel_d: int = param(21, like="kernel_w", least=0)
    dilation_d: int = param(22, like="dilation_w", least=1)
    stride_d: int = param(23, like="stride_w", least=1)
    pad_front: int = param(24, like="pad_left")
    pad_behind: int = param(17, like="pad_front")
