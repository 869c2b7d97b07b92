"""A convolution and its two transposes, as one JAX primitive.

They are the three partial derivatives of the number `sum(convolve(x, kernel) * y)`, so each one's
transposes are the other two. That gives every order of derivative in either mode, each in the form
that suits it. `jax.custom_vjp` would rule out `jvp`, and `jax.custom_jvp` cannot say how to
transpose. `vmap` joins its axis to the batch, so that a kernel's gradient is summed in one product.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from jaxnn.layers.linear import PRECISION
from jaxnn.layers.varying import varying_like
from jaxnn.layers.windows import positions, spans

Shape = tuple[int, ...]


class Part(IntEnum):
    """Inputs and outputs are `(batch, *spatial, channels)`."""

    INPUT = 0
    KERNEL = 1
    OUTPUT = 2


@dataclass(frozen=True)
class Geometry:
    """A convolution but for its arrays. It pads with zeros, and crops where that is negative."""

    input: Shape
    """Without the batch."""
    kernel: Shape
    stride: Shape
    dilation: Shape
    padding: tuple[tuple[int, int], ...]
    exact: bool = False
    """Whether the sums of whole numbers must come out exactly."""

    @property
    def window(self) -> Shape:
        return self.kernel[:-2]

    @property
    def groups(self) -> int:
        return self.input[-1] // self.kernel[-2]

    @property
    def output(self) -> Shape:
        padded = [size + sum(pair) for size, pair in zip(self.input, self.padding)]
        return *positions(padded, spans(self.window, self.dilation), self.stride), self.kernel[-1]

    def shape(self, part: Part, batch: int) -> Shape:
        return ((batch, *self.input), self.kernel, (batch, *self.output))[part]


Form = Callable[[Array, Array, Geometry, Part], Array]
"""Gives one part from the other two, in their order."""


def definition(a: Array, b: Array, geometry: Geometry, part: Part) -> Array:
    """By `lax.conv_general_dilated`, and JAX's own transposes of it."""
    if part is not Part.OUTPUT:
        a, b = varying_like((a, b))
        convolve = partial(definition, geometry=geometry, part=Part.OUTPUT)
        linear = partial(convolve, b=a) if part is Part.INPUT else partial(convolve, a)
        like = jnp.zeros_like(b, shape=geometry.shape(part, len(b)))
        return jax.linear_transpose(linear, like)(b)[0]
    spatial = "DHW"[-len(geometry.window) :]
    return lax.conv_general_dilated(
        a,
        b,
        geometry.stride,
        geometry.padding,
        rhs_dilation=geometry.dilation,
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=geometry.groups,
        precision=PRECISION,
    )


def primitive(name: str, cpu_form: Form) -> Form:
    """`cpu_form` on a CPU, and the definition wherever else a program is lowered for."""
    p = Primitive(name)

    def bound(a: Array, b: Array, geometry: Geometry, part: Part) -> Array:
        return p.bind(*varying_like((a, b)), geometry=geometry, part=part)

    def abstract(a: Any, b: Any, geometry: Geometry, part: Part) -> Any:
        data = b if part is Part.INPUT else a
        # With explicit sharding, a result is split along the batch as the data are.
        spec = PartitionSpec(*(() if part is Part.KERNEL else data.sharding.spec[:1]))
        shape = geometry.shape(part, data.shape[0])
        return data.update(shape=shape, sharding=data.sharding.update(spec=spec), weak_type=False)

    def transpose(
        index: int, cotangent: Array, a: Any, b: Any, geometry: Geometry, part: Part
    ) -> Array:
        parts = [a, b]
        parts.insert(part, cotangent)
        wanted = [each for each in Part if each is not part][index]
        del parts[wanted]
        return bound(parts[0], parts[1], geometry, wanted)

    def batch(arrays: Any, axes: Any, geometry: Geometry, part: Part) -> tuple[Array, int]:
        data = int(part is Part.INPUT)
        if part is Part.KERNEL or axes[1 - data] is not None:  # A kernel for each sample.
            return jax.vmap(lambda a, b: cpu_form(a, b, geometry, part), axes)(*arrays), 0
        x = jnp.moveaxis(arrays[data], axes[data], 0)
        pair = [x.reshape(-1, *x.shape[2:]), arrays[1 - data]][:: 1 - 2 * data]
        y = bound(pair[0], pair[1], geometry, part)
        return y.reshape(*x.shape[:2], *y.shape[1:]), 0

    p.def_impl(jax.jit(cpu_form, static_argnames=("geometry", "part")))
    p.def_abstract_eval(abstract)
    ad.defbilinear(p, partial(transpose, 0), partial(transpose, 1))
    batching.primitive_batchers[p] = batch
    mlir.register_lowering(p, mlir.lower_fun(definition, multiple_results=False))
    mlir.register_lowering(p, mlir.lower_fun(cpu_form, multiple_results=False), platform="cpu")
    return bound
