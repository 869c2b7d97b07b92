"""What an op declares about the arrays that it stores."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.layers.integer.rounding import round_half_away, rounded
from jaxnn.layers.shapes import Shape

Weights = Mapping[str, Array]
NetWeights = Mapping[str, Weights]
"""By layer, and then by name."""
BLOB_SCALE = "blob_scale"
"""A weight that no op declares: the scale of a layer's result, while that is trained."""


@dataclass(frozen=True)
class KernelQuantization:
    """For a kernel whose scales are weights of their own, as in ncnn.

    The kernel is held as real numbers, and stands for `round(kernel * scale) / scale`.
    The scales are aligned with the kernel's last axes. Its methods keep NumPy arrays on the host.
    """

    scale: str
    """The name of the weight that holds the scales."""
    block_size: int = 1
    """Along an axis with fewer scales than elements, how many neighbours share one."""
    bits: int = 8
    packed: bool = False
    """Whether the file has each row as bare bits, with no tag."""
    symmetric: bool = False
    """Whether the lowest integer is left unused."""

    @property
    def limits(self) -> tuple[int, int]:
        return self.symmetric - 2 ** (self.bits - 1), 2 ** (self.bits - 1) - 1

    def spread(self, scale: Any, shape: tuple[int, ...]) -> Any:
        """The scales, in a shape that broadcasts against the kernel's."""
        for axis in range(-scale.ndim, 0):
            if scale.shape[axis] not in (1, shape[axis]):
                scale = scale.take(np.arange(shape[axis]) // self.block_size, axis)
        return scale

    def factor(self, scale: Any, shape: tuple[int, ...]) -> Any:
        """From the kernel to its integers. A scale of 0 or infinity counts as 1, to keep those."""
        xp: Any = jnp if isinstance(scale, Array) else np
        return self.spread(xp.where(xp.isfinite(scale) & (scale != 0), scale, 1), shape)

    def integers(self, kernel: Any, scale: Any) -> Any:
        exact = kernel * self.factor(scale, kernel.shape)
        if isinstance(exact, Array):
            return rounded(exact, *self.limits)
        return round_half_away(exact).clip(*self.limits).astype(np.float32)

    def fitted(self, kernel: np.ndarray, shape: tuple[int, ...], limit: int) -> np.ndarray:
        """Scales of the given shape, each of which takes its largest weight to `limit`."""
        owner = np.broadcast_to(
            self.spread(np.arange(np.prod(shape)).reshape(shape), kernel.shape), kernel.shape
        )
        largest = np.zeros(shape, np.float32)
        np.maximum.at(largest.ravel(), owner.ravel(), abs(kernel).ravel())
        # A channel of zeros gets the range of the widest, which leaves it room to be trained.
        return limit / np.where(largest > 1e-20, largest, max(largest.max(), 1e-3))


class Role(Enum):
    """What a weight is for, which decides its Flax variable type."""

    TRAINABLE = auto()
    STATISTIC = auto()
    CONSTANT = auto()
    WEIGHT_SCALE = auto()
    ACTIVATION_SCALE = auto()


@dataclass(frozen=True)
class WeightSpec:
    """One array that an operation stores."""

    name: str
    stored_shape: Shape
    """The shape in the file."""
    axes: tuple[int, ...] | None = None
    """The transposition from the stored shape to the one that the operation computes with."""
    tagged: bool = False
    """Whether the file says how it is stored. Otherwise it is bare float32."""
    role: Role = Role.TRAINABLE
    mean: float = 0.0
    std: float = 0.1
    fan_in: float | None = None
    """For a kernel, the number of terms in each sum. It replaces `std` for random weights."""
    quantization: KernelQuantization | None = None
    in_bytes: bool = False
    """Whether the file has it as bare int8, with no tag and no scale."""

    def with_quantization(self, quantization: KernelQuantization) -> Self:
        return replace(self, quantization=quantization)

    @property
    def order(self) -> tuple[int, ...]:
        return self.axes or tuple(range(len(self.stored_shape)))

    @property
    def shape(self) -> Shape:
        return tuple(self.stored_shape[axis] for axis in self.order)
