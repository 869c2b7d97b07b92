"""Which weights are saved in float32, though half precision was asked for or is what they had."""

import numpy as np

from jaxnn.errors import quoted, warn

_HARMLESS_LOSS, _NOTABLE_LOSS = 0.01, 0.25
"""Of the change to an array since it was loaded, the share that rounding takes away."""


def sampled(values: np.ndarray) -> np.ndarray:
    """A few of a flat array's values. Those from loading tell what training has changed."""
    return values[:: len(values) // 256 + 1].astype(np.float32)


class Rounding:
    """For one file. `is_asked_for` says that the user chose the storage."""

    def __init__(self, *, is_asked_for: bool) -> None:
        self._is_asked_for = is_asked_for
        self._overflows: list[str] = []
        self._losses: list[float] = []

    def allows(self, layer: str, values: np.ndarray, rounded: np.ndarray, sample: bytes) -> bool:
        """Whether a flat array can be saved as `rounded`. `sample` is from when it was loaded."""
        if np.array_equal(values, rounded := rounded.astype(np.float32), equal_nan=True):
            return True
        if np.isinf(rounded).sum() > np.isinf(values).sum():
            self._overflows.append(layer)
            return False
        loss = _lost_share(np.frombuffer(sample, np.float32), sampled(values), sampled(rounded))
        if not self._is_asked_for:
            return loss is not None and loss < _HARMLESS_LOSS
        self._losses += [] if loss is None else [loss]
        return True

    def report(self) -> None:
        """Says where the storage that was asked for is not, or does harm."""
        if self._is_asked_for and self._overflows:
            layers = quoted(self._overflows)
            warn(f"weights of {layers} are too large for half precision, and stay in float32")
        if self._losses and (lost := np.median(self._losses)) > _NOTABLE_LOSS:
            warn(
                f"half precision loses about {lost:.0%} of the change to the weights, which "
                "saving without `storage` would keep"
            )


def _lost_share(before: np.ndarray, after: np.ndarray, rounded: np.ndarray) -> float | None:
    if before.shape != after.shape:
        return None
    is_finite = np.isfinite(before) & np.isfinite(after)
    before, after, rounded = (x[is_finite].astype(float) for x in (before, after, rounded))
    change = np.linalg.norm(after - before)
    return float(np.linalg.norm(after - rounded) / change) if change else None
