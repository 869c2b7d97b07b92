"""Statistics of a batch, for layers that see one sample of it."""

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxnn.layers.arithmetic import wide

# `lax.pmean` over the nearest `vmap`, which need not have a name. Without one, it is the identity.
_batch_mean = Primitive("batch_mean")
_batch_mean.def_impl(lambda x: x)
_batch_mean.def_abstract_eval(lambda x: x)
ad.deflinear2(_batch_mean, lambda cotangent, _: [_batch_mean.bind(cotangent)])
batching.primitive_batchers[_batch_mean] = lambda xs, axes: (xs[0].mean(axes[0]), None)
mlir.register_lowering(_batch_mean, lambda _, x: [x])


def moments(x: Array) -> tuple[Array, Array]:
    """The mean and the variance of each channel, over all positions and the nearest `vmap`."""
    rows = wide(x).reshape(-1, x.shape[-1])
    mean = _batch_mean.bind(rows.mean(0))
    return mean, _batch_mean.bind(jnp.square(rows - mean).mean(0))
