"""Fourier transforms, and the parts of complex numbers."""

import jax.numpy as jnp
from jax import Array

from jaxnn.errors import Limit, require
from jaxnn.ops.tflite.declaration import Operator
from jaxnn.ops.tflite.operands import Free, Index, Real, sizes


class RFFT2D(Operator):
    gives_data = False

    def compute(self, x: Real, lengths: Index) -> Array:
        shape = sizes(lengths, 2)
        require(x.ndim > 1 and min(shape) > 0, "needs two axes, and positive lengths")
        Limit.AXIS.check(max(shape))
        return jnp.fft.rfft2(x, shape)


class REAL(Operator):
    gives_data = False

    def compute(self, x: Free) -> Array:
        return jnp.real(x)


class IMAG(REAL):
    def compute(self, x: Free) -> Array:
        return jnp.imag(x)


class COMPLEX_ABS(REAL):
    def compute(self, x: Free) -> Array:
        return jnp.abs(x)
