"""Warnings about what saving in half precision does to weights."""

import numpy as np

from jaxnn.errors import quoted, warn

_NOTABLE_LOSS = 0.25


def sampled(values: np.ndarray) -> np.ndarray:
    """A few of a flat array's values. Those from loading tell what training has changed."""
    return values[:: len(values) // 256 + 1].astype(np.float32)


class RoundingWatch:
    def __init__(self) -> None:
        self._overflows: list[str] = []
        self._losses: list[float] = []

    def see(self, layer: str, values: np.ndarray, written: np.ndarray, sample: bytes) -> None:
        if np.isinf(written).sum() > np.isinf(values).sum():
            self._overflows.append(layer)
        before, after = np.frombuffer(sample, np.float32), sampled(values)
        if before.shape == after.shape and (update := np.linalg.norm(after - before)) > 0:
            self._losses.append(float(np.linalg.norm(after - sampled(written)) / update))

    def warn(self) -> None:
        cure = 'save with storage="fp32"'
        if self._overflows:
            layers = quoted(self._overflows)
            warn(
                f"weights of {layers} are too large for half precision, and became infinite: {cure}"
            )
        elif self._losses and (lost := np.median(self._losses)) > _NOTABLE_LOSS:
            warn(f"half precision loses about {lost:.0%} of the change to the weights: {cure}")
