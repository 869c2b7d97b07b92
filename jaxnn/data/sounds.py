"""`.wav` files."""

import struct
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxnn.errors import Error, located, require

SUFFIX = ".wav"
RATES = range(1000, 768_001)


class Sound(NamedTuple):
    samples: np.ndarray
    """One channel, from -1 to 1."""
    rate: int

    def at(self, rate: int) -> "Sound":
        from scipy.signal import resample_poly  # It takes a second, so only when it is needed.

        return Sound(np.asarray(resample_poly(self.samples, rate, self.rate), np.float32), rate)


def holds_sound(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX


def read_sound(path: Path) -> Sound:
    """Its channels are averaged."""
    from scipy.io import wavfile

    with located(path), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Chunk .* not understood")  # Editors add their own.
        try:
            rate, data = wavfile.read(path)
        except (ValueError, EOFError, UnboundLocalError, ZeroDivisionError, struct.error) as error:
            raise Error(f"is not a WAV file of PCM or float samples ({error})") from None
        require(data.size and rate in RATES, "holds no sound")
    x = data.reshape(len(data), -1).mean(1, np.float64)
    if data.dtype.kind in "iu":
        x = x / 2 ** (8 * data.itemsize - 1) - (data.dtype.kind == "u")
    return Sound(x.astype(np.float32), rate)
