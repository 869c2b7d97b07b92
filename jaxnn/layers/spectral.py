"""The short-time Fourier transform and its inverse."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.layers.arithmetic import floating
from jaxnn.layers.shapes import expect
from jaxnn.layers.windows import positions


def stft(x: Array, window: np.ndarray, hop: int, *, onesided: bool = True) -> Array:
    """`(samples,)` to the complex `(frames, frequencies)`, by a window `(length,)`, unpadded.

    >>> stft(jnp.ones(16), np.hanning(8), hop=4).shape
    (3, 5)
    """
    expect("x", x, "samples")
    (frames,) = positions(x.shape, window.shape, [hop])
    segments = floating(x)[_frame_indices(frames, len(window), hop)] * window
    return jnp.fft.rfft(segments) if onesided else jnp.fft.fft(segments)


def inverse_stft(spectrum: Array, window: np.ndarray, hop: int) -> Array:
    """The complex `(samples,)` whose `stft`, one-sided or not, is closest to `spectrum`.

    `spectrum` is `(frames, frequencies)`, and `window` is `(length,)`.

    >>> inverse_stft(stft(jnp.ones(8), np.ones(4), 2), np.ones(4), 2).real.round().tolist()
    [1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0]
    """
    expect("spectrum", spectrum, "frames", "frequencies")
    frames, frequencies = spectrum.shape
    mirrored = spectrum[:, len(window) - frequencies : 0 : -1].conj()
    segments = jnp.fft.ifft(jnp.concatenate([spectrum, mirrored], axis=1)) * window
    index = _frame_indices(frames, len(window), hop)
    energy = np.bincount(index.ravel(), np.tile(np.square(window, dtype=float), frames))
    energy = energy.astype(segments.real.dtype)
    signal = jnp.zeros(len(energy), segments.dtype).at[index].add(segments)
    return signal / np.where(energy == 0, 1, energy)


def _frame_indices(frames: int, length: int, hop: int) -> np.ndarray:
    return np.arange(frames)[:, None] * hop + np.arange(length)
