"""The types that bring data in, hand it on, or change how it is held."""

from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum

import jax.numpy as jnp
from jax import Array, lax

from jaxnn import layers
from jaxnn.core import Role, Shape, Weights, WeightSpec
from jaxnn.errors import Error
from jaxnn.ops.ncnn.declaration import MANY, Layer, exactly, param
from jaxnn.ops.ncnn.reshaping import Movement

_TAGGED, _FLOATS, _BYTES = 0, 1, (3, 4, 6, 8)
"""The types of ncnn's `ModelBin::load`."""


class _Shaped(Layer):
    w: int = param(0)
    h: int = param(1)
    c: int = param(2)
    d: int = param(11)

    @property
    def shape(self) -> Shape:
        if self.d:
            return self.c, self.d, self.h, self.w
        return (self.c, self.h, self.w) if self.c else (self.h, self.w) if self.h else (self.w,)

    def arity(self) -> range:
        return exactly(0)


class Input(_Shaped, index=16):
    """Names inputs of the net. Its sizes are a hint, which ncnn does not enforce."""


class MemoryData(_Shaped, index=19):
    """A stored blob. It is a constant, not a trainable parameter."""

    load_type: int = param(21, 1)

    def check(self) -> None:
        if self.load_type not in (_TAGGED, _FLOATS, *_BYTES):
            raise Error(f"has the load_type {self.load_type}, which ncnn does not know")

    def weights(self) -> Iterator[WeightSpec]:
        if self.shape != (0,):
            spec = WeightSpec("data", self.shape, role=Role.CONSTANT, mean=1.0)
            yield replace(spec, tagged=self.load_type == _TAGGED, in_bytes=self.load_type in _BYTES)

    def __call__(self, weights: Weights) -> Array:
        return weights.get("data", jnp.zeros(1))


class Split(Movement, index=33):
    """Hands one blob to several layers."""

    needs = None

    def __call__(self, weights: Weights, x: Array) -> list[Array]:
        return [x] * self.num_outputs


class DeepCopy(Split, index=70):
    """Gives its input."""


class Noop(Movement, index=68):
    """Gives its inputs."""

    needs = None

    def arity(self) -> range:
        return range(self.num_outputs, MANY + 1)

    def __call__(self, weights: Weights, *xs: Array) -> tuple[Array, ...]:
        return xs


class Packing(Movement, index=62):
    """Gives its input, padded to whole packs if asked. Packing concerns only ncnn's memory."""

    out_elempack: int = param(0, 1, least=1)
    use_padding: bool = param(1)

    def __call__(self, weights: Weights, x: Array) -> Array:
        return layers.pad(x, [(0, -len(x) % self.out_elempack)]) if self.use_padding else x


class Element(IntEnum):
    AUTO = 0
    FLOAT32 = 1
    FLOAT16 = 2
    INT8 = 3
    BFLOAT16 = 4


class Cast(Movement, index=64):
    """Converts between float32 and float16 or bfloat16, or from int8."""

    needs = None

    type_from: Element = param(0)
    type_to: Element = param(1)

    def __call__(self, weights: Weights, x: Array) -> Array:
        if self.type_from == self.type_to:
            return x
        if self.type_to in (Element.AUTO, Element.INT8):
            raise Error(f"cannot convert to {self.type_to.name}")
        if x.dtype == jnp.uint16:  # How ncnn's Python module holds half-precision numbers.
            x = x.view(self.type_from.name.lower())
        if self.type_to is Element.BFLOAT16:
            x = _ties_away(x.astype(jnp.float32))
        return x.astype(self.type_to.name.lower())


def _ties_away(x: Array) -> Array:
    """Nudges a float32 halfway between two bfloat16 numbers toward the one that ncnn takes."""
    tie = lax.stop_gradient(x).view(jnp.uint32) & 0xFFFF == 0x8000
    return jnp.where(tie, x * (1 + 2**-12), x)
