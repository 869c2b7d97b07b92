"""What a net is compared with."""

from dataclasses import dataclass, field

import numpy as np

Blobs = dict[str, np.ndarray]


@dataclass
class Reference:
    name: str
    blobs: Blobs
    """Under the net's names, in its layouts where they fit, and as real values."""
    notes: list[str] = field(default_factory=list)
    failure: str | None = None
    exact: bool = False
    """Whether it defines the results of quantised layers, so that no tolerance applies to them."""
    earlier: Blobs = field(default_factory=dict)
    """The outputs in the frames before the last, stacked."""
