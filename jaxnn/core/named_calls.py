"""Functions that stay whole while a net is converted, where their primitives would lose something.

| Name | Arrays | Parameters |
| --- | --- | --- |
| `finite` | Any | |
| `same_convolution` | `(batch, *spatial, in)`, and a kernel | `stride`, `dilation` |
| `resample` | `(batch, h, w, channels)` | `points` for each axis, `linear`, `origin` |
| `lstm` | A batch of sequences; four kernels, recurrent kernels and biases | `clip`, `time_major` |
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

wanted = jax.make_user_context(frozenset())
"""The names that the format being converted to knows. It is part of `jit`'s cache key."""
PRIMITIVE = Primitive("named_call")


@dataclass(frozen=True, eq=False)
class Call:
    name: str
    function: Callable[..., Array]
    params: Mapping[str, Any]


def named_call(name: str, function: Callable[..., Array], *arrays: Any, **params: Any) -> Array:
    """`function(*arrays)`. The `params` describe that function to an emitter."""
    if name not in wanted.value:
        return function(*arrays)
    return PRIMITIVE.bind(*arrays, call=Call(name, function, params))


def _result(*arrays: Any, call: Call) -> Any:
    y = jax.eval_shape(call.function, *arrays)
    return jax.core.ShapedArray(y.shape, y.dtype)


def _inline(*arrays: Any, call: Call) -> Array:
    return call.function(*arrays)


def _batched(arrays: Any, axes: Any, *, call: Call) -> tuple[Array, int]:
    return jax.vmap(call.function, tuple(axes))(*arrays), 0


PRIMITIVE.def_abstract_eval(_result)
# What an op computes ahead, such as the length of a loop, runs the function itself.
PRIMITIVE.def_impl(_inline)
mlir.register_lowering(PRIMITIVE, mlir.lower_fun(_inline, multiple_results=False))
batching.primitive_batchers[PRIMITIVE] = _batched
