"""The types that combine the elements along some axes."""

from collections.abc import Callable
from enum import IntEnum

import jax
import jax.numpy as jnp
from jax import Array

from jaxnn.core import AxisOp, Layout, Weights
from jaxnn.errors import Error
from jaxnn.layers.arithmetic import log, sqrt
from jaxnn.ops.ncnn import mat
from jaxnn.ops.ncnn.declaration import Complaint, Ints, Layer, Params, param

_TOO_OLD = "is from an old converter, and today's ncnn refuses it; save() writes today's form"


class Softmax(Layer, AxisOp, index=32):
    """The softmax along an axis."""

    axis: int = param(0)
    fixbug0: bool = param(1)

    @classmethod
    def modernized(cls, params: Params, complain: Complaint) -> Params:
        if params.get(1) or not params.get(0):
            return params
        complain(_TOO_OLD)
        return {**params, 1: 1}

    def __call__(self, weights: Weights, x: Array) -> Array:
        for axis in mat.axis_indices((self.axis,), x.ndim):
            x = jax.nn.softmax(x, self.layout.axis(axis, x.ndim))
        return x


class Operation(IntEnum):
    SUM = 0
    ASUM = 1
    SUMSQ = 2
    MEAN = 3
    MAX = 4
    MIN = 5
    PROD = 6
    L1 = 7
    L2 = 8
    LOGSUM = 9
    LOGSUMEXP = 10


_REDUCTIONS: dict[Operation, Callable[[Array, list[int]], Array]] = {
    Operation.SUM: jnp.sum,
    Operation.ASUM: lambda x, axes: jnp.abs(x).sum(axes),
    Operation.SUMSQ: lambda x, axes: jnp.square(x).sum(axes),
    Operation.MEAN: jnp.mean,
    Operation.MAX: jnp.max,
    Operation.MIN: jnp.min,
    Operation.PROD: jnp.prod,
    Operation.L1: lambda x, axes: jnp.abs(x).sum(axes),
    Operation.L2: lambda x, axes: sqrt(jnp.square(x).sum(axes)),
    Operation.LOGSUM: lambda x, axes: log(x.sum(axes)),
    Operation.LOGSUMEXP: jax.nn.logsumexp,
}


class Reduction(Layer, AxisOp, index=25):
    """Reduces all axes or the chosen ones, and multiplies by `coeff`."""

    operation: Operation = param(0)
    reduce_all: bool = param(1, True)
    coeff: float = param(2, 1.0)
    axes: Ints = param(3, ())
    keepdims: bool = param(4)
    fixbug0: bool = param(5)

    @classmethod
    def modernized(cls, params: Params, complain: Complaint) -> Params:
        axes = params.get(3)
        if params.get(5) or not axes or not isinstance(axes, tuple):
            return params
        complain(_TOO_OLD)
        # The old converters that wrote these files counted a batch axis.
        return {**params, 3: tuple(axis - (axis > 0) for axis in axes if axis), 5: 1}

    def __call__(self, weights: Weights, x: Array) -> Array:
        everything = self.reduce_all or x.ndim == 1
        chosen = range(x.ndim) if everything else mat.axis_indices(self.axes, x.ndim)
        axes = [self.layout.axis(axis, x.ndim) for axis in chosen]
        y = _REDUCTIONS[self.operation](x, axes) * self.coeff
        if self.keepdims:
            return jnp.expand_dims(y, axes)
        # Without its channels, what is left is in file order.
        return Layout.FILE.convert(jnp.atleast_1d(y), self.layout) if 0 in chosen else y


class CumulativeSum(Layer, AxisOp, index=98):
    """The running sum along an axis."""

    axis: int = param(0)

    def __call__(self, weights: Weights, x: Array) -> Array:
        return jnp.cumsum(x, self.layout.axis(mat.axis_index(self.axis, x.ndim), x.ndim))


class ArgMax(Layer, index=1):
    """The flat indices of the `topk` largest elements as one row, optionally below their values."""

    out_max_val: bool = param(0)
    topk: int = param(1, 1, least=1)

    def __call__(self, weights: Weights, x: Array) -> Array:
        if x.size < self.topk:
            raise Error(f"needs at least {self.topk} elements")
        # Backwards, since ncnn prefers the higher index among equals.
        values, from_end = jax.lax.top_k(x.ravel()[::-1], self.topk)
        indices = (x.size - 1 - from_end).astype(jnp.promote_types(x.dtype, jnp.float32))
        return jnp.stack([values, indices] if self.out_max_val else [indices])
