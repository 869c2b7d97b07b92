"""What a typed format, such as TFLite's, declares about a blob or a stored array."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.layers.quantization import Sum, divided, round_half_away, rounded


class Source(Enum):
    COMPUTED = auto()
    STORED = auto()
    STATE = auto()


@dataclass(frozen=True)
class Tensor:
    """A quantised one stands for `scale * (integer - zero_point)`.

    Between layers, and as a weight, it is held as that real value. A kernel works on its `steps`,
    the integers less their zero point.
    """

    shape: tuple[int, ...]
    dtype: str = "float32"
    scales: tuple[float, ...] = ()
    zero_points: tuple[int, ...] = ()
    axis: int = 0
    """Along which there is a scale for each index, if there are several."""
    source: Source = Source.COMPUTED
    data: bytes = field(default=b"", repr=False)
    """The stored values of what is small, is an index, or has more bits than float32."""
    symmetric: bool = False
    """Whether -128 is left unused, as kernels expect of int8 weights."""
    dequantized: bool = False
    """Whether its consumer gets it as float32, whatever its stored type."""
    sample: bytes = field(default=b"", repr=False)
    """Some of the values in half precision, by which saving judges what training has changed."""
    name: bytes = b""
    signature: tuple[int, ...] = ()

    @property
    def quantized(self) -> bool:
        return bool(self.scales)

    @property
    def is_real(self) -> bool:
        return self.quantized or self.dtype.startswith("float")

    @property
    def first_axis_is_free(self) -> bool:
        return self.signature[:1] == (-1,)

    @property
    def bits(self) -> int:
        return np.dtype(self.dtype).itemsize * 8

    @property
    def scale(self) -> Any:
        return self._along_axis(self.scales, np.float32)

    @property
    def zero_point(self) -> Any:
        return self._along_axis(self.zero_points, np.int32)

    def _along_axis(self, values: Sequence[float], dtype: type) -> Any:
        if len(set(values)) == 1:
            return dtype(values[0])
        return np.array(values, dtype).reshape(-1, *[1] * (len(self.shape) - 1 - self.axis))

    @property
    def values(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)

    def encodes_like(self, other: "Tensor") -> bool:
        mine, theirs = ((t.dtype, t.scales, t.zero_points) for t in (self, other))
        return mine == theirs

    def with_encoding_of(self, other: "Tensor") -> "Tensor":
        return replace(self, dtype=other.dtype, scales=other.scales, zero_points=other.zero_points)

    def transposed(self, axes: Sequence[int]) -> "Tensor":
        return replace(self, shape=tuple(self.shape[a] for a in axes), axis=axes.index(self.axis))

    def limits(self, low: float = -np.inf, high: float = np.inf) -> tuple[Any, Any]:
        """The least and the most steps, within the type and between two real bounds."""
        info = np.iinfo(self.dtype)
        least, most = info.min + self.symmetric - self.zero_point, info.max - self.zero_point
        bounds = (round_half_away(np.float32(x) / self.scale) for x in (low, high))
        return tuple(np.clip(bound, least, most).astype(np.int32) for bound in bounds)

    def real(self, steps: Any) -> Any:
        return steps.astype(np.float32) * self.scale

    def steps(self, x: Any) -> Any:
        """Of values that lie on the grid, or of weights, for which ties do not matter."""
        return (x * (1 / self.scale)).round().clip(*self.limits()).astype(np.int32)

    def snapped(self, x: Array) -> Array:
        """Rounds any values to the grid. The gradient passes where they are within its range."""
        return self.real(rounded(divided(jnp.asarray(x), self.scale), *self.limits()))

    def integers(self, x: Any) -> Any:
        return (self.steps(x) + self.zero_point).astype(self.dtype)

    def change(self, x: Any) -> Any:
        """For a bias, which float32 cannot hold exactly: its steps from the stored integers."""
        info, stored, most = np.iinfo(self.dtype), self.values.astype(float), 2.0**31 - 2**8
        steps = ((x - self.real(self.values)) / self.scale).round().clip(-most, most)
        room = (np.clip(end - stored, -most, most).astype(np.int32) for end in (info.min, info.max))
        return steps.astype(np.int32).clip(*room)

    def wide_steps(self, x: Array) -> Sum:
        stored: Any = self.values
        return Sum.of(self.change(x)).plus(Sum(stored.astype(np.int32), stored.astype(np.float32)))
