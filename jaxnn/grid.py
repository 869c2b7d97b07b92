"""How a stored kernel is quantised, where its scales are weights of their own."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.layers.quantization import round_half_away, rounded


@dataclass(frozen=True)
class Grid:
    """The kernel is held as real numbers, and stands for `round(kernel * scale) / scale`.

    The scales are aligned with the kernel's last axes. Its methods keep NumPy arrays on the host.
    """

    scale: str
    """The name of the weight that holds the scales."""
    run: int = 1
    """Along an axis with fewer scales than cells, how many neighbours share one."""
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
                scale = scale.take(np.arange(shape[axis]) // self.run, axis)
        return scale

    def factor(self, scale: Any, shape: tuple[int, ...]) -> Any:
        """From the kernel to its steps. A scale of 0 or infinity counts as 1, to keep those."""
        xp: Any = jnp if isinstance(scale, Array) else np
        return self.spread(xp.where(xp.isfinite(scale) & (scale != 0), scale, 1), shape)

    def steps(self, kernel: Any, scale: Any) -> Any:
        exact = kernel * self.factor(scale, kernel.shape)
        if isinstance(exact, Array):
            return rounded(exact, *self.limits)
        return round_half_away(exact).clip(*self.limits).astype(np.float32)

    def fitted(self, kernel: np.ndarray, shape: tuple[int, ...], steps: int) -> np.ndarray:
        """Scales of the given shape, each of which takes its largest weight to so many steps."""
        owner = np.broadcast_to(
            self.spread(np.arange(np.prod(shape)).reshape(shape), kernel.shape), kernel.shape
        )
        largest = np.zeros(shape, np.float32)
        np.maximum.at(largest.ravel(), owner.ravel(), abs(kernel).ravel())
        # A channel of zeros gets the range of the widest, which leaves it room to be trained.
        return steps / np.where(largest > 1e-20, largest, max(largest.max(), 1e-3))
