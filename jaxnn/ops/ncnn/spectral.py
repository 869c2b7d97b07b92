"""Spectrograms. A complex number is a last axis of two."""

import math
from collections.abc import Sequence
from enum import IntEnum

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn import layers
from jaxnn.core import Shape, Weights
from jaxnn.errors import Error, Limit
from jaxnn.layers.arithmetic import sqrt, wide
from jaxnn.layers.padding import halves
from jaxnn.ops.ncnn import mat
from jaxnn.ops.ncnn.declaration import Layer, param
from jaxnn.ops.ncnn.slicing import Border


class Taper(IntEnum):
    ONES = 0
    HANN = 1
    HAMMING = 2


class Normalized(IntEnum):
    NO = 0
    BY_LENGTH = 1
    BY_WINDOW = 2


class Spectrum(IntEnum):
    COMPLEX = 0
    MAGNITUDE = 1
    POWER = 2


class Part(IntEnum):
    COMPLEX = 0
    REAL = 1
    IMAGINARY = 2


class _Framed(Layer):
    n_fft: int = param(0, least=1)
    hoplen: int = param(2, None, least=1)
    winlen: int = param(3, like="n_fft", least=1)
    window_type: Taper = param(4)
    center: bool = param(5, True)
    normalized: Normalized = param(7)

    def check(self) -> None:
        if self.winlen > self.n_fft or self.hop < 1:
            raise Error("needs a window within n_fft, and a positive hop")
        Limit.AXIS.check(max(self.n_fft, self.hop))

    @property
    def hop(self) -> int:
        return self.hoplen or self.n_fft // 4

    @property
    def window(self) -> np.ndarray:
        level = (1.0, 0.5, 0.54)[self.window_type]
        taper = level - (1 - level) * np.cos(2 * np.pi * np.arange(self.winlen) / self.winlen)
        return np.pad(taper, halves(self.n_fft - self.winlen)).astype(np.float32)

    @property
    def norm(self) -> float:
        return math.sqrt((1, self.n_fft, np.square(self.window).sum())[self.normalized])


def _pairs(z: Array) -> Array:
    return jnp.stack([z.real, z.imag], axis=-1)


class Spectrogram(_Framed, index=105):
    """A signal to `(frequencies, frames)`. The hop is `n_fft / 4` by default."""

    power: Spectrum = param(1)
    pad_type: Border = param(6, Border.REFLECT)
    onesided: bool = param(8, True)

    def conform(self, x: Shape) -> Sequence[Shape]:
        return [mat.viewed(x, "w")]

    def __call__(self, weights: Weights, x: Array) -> Array:
        if self.center:
            x = layers.pad(x, [(self.n_fft // 2,) * 2], mode=self.pad_type.mode)
        y = _pairs(layers.stft(x, self.window, self.hop, onesided=self.onesided).T / self.norm)
        if self.power is Spectrum.COMPLEX:
            return y
        energy = jnp.square(y).sum(-1)
        return energy if self.power is Spectrum.POWER else sqrt(energy)


class InverseSpectrogram(_Framed, index=106):
    """A complex `(frequencies, frames, 2)` to its signal. The hop is `n_fft / 4` by default."""

    returns: Part = param(1)

    def conform(self, x: Shape) -> Sequence[Shape]:
        frequencies = self.n_fft if x[0] == self.n_fft else self.n_fft // 2 + 1
        return [mat.viewed(x, "chw", c=frequencies, w=2)]

    def __call__(self, weights: Weights, x: Array) -> Array:
        x = wide(x) * self.norm
        z = layers.inverse_stft(lax.complex(x[..., 0], x[..., 1]).T, self.window, self.hop)
        if self.center:
            z = layers.pad(z, [(-(self.n_fft // 2),) * 2])
        return (_pairs(z), z.real, z.imag)[self.returns]
