"""The short-time Fourier transform and its inverse."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.layers.arithmetic import floating
from jaxnn.layers.windows import positions


def stft(x: Array, window: np.ndarray, hop: int, *, onesided: bool = True) -> Array:
    """`(samples,)` to the complex `(frames, frequencies)`, without padding."""
    (frames,) = positions(x.shape, window.shape, [hop])
    segments = floating(x)[_frame_indices(frames, len(window), hop)] * window
    return jnp.fft.rfft(segments) if onesided else jnp.fft.fft(segments)


def inverse_stft(spectrum: Array, window: np.ndarray, hop: int) -> Array:
    """The complex signal whose `stft`, one-sided or not, is closest to `spectrum`."""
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
