"""The distance between two versions of an array."""

import numpy as np


def absolute_gaps(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """For each element. Equal infinities and two NaNs are 0 apart."""
    a, b = ours.astype(np.float64), theirs.astype(np.float64)
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, gaps)
