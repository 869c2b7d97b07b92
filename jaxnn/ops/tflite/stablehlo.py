"""The operators of StableHLO that LiteRT has kernels for. They are XLA's own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn.errors import Error, Limit, require
from jaxnn.ops.tflite.arithmetic import Binary, declare
from jaxnn.ops.tflite.control_flow import Calling
from jaxnn.ops.tflite.declaration import Movement, Operator
from jaxnn.ops.tflite.operands import Index, vector

declare(Binary, STABLEHLO_ADD=jnp.add, STABLEHLO_MULTIPLY=jnp.multiply)
declare(Binary, STABLEHLO_MAXIMUM=jnp.maximum, STABLEHLO_MINIMUM=jnp.minimum)
declare(Binary, STABLEHLO_AND=jnp.bitwise_and, STABLEHLO_SHIFT_LEFT=jnp.left_shift)

_REDUCERS: dict[str, Callable[..., Array]] = {
    "ADD": jnp.sum,
    "MUL": jnp.prod,
    "MINIMUM": jnp.min,
    "MAXIMUM": jnp.max,
    "LOGICAL_AND": jnp.all,
    "LOGICAL_OR": jnp.any,
}
"""In the order of the schema's `ReduceWindowFunction`, from 1."""
_SCATTERS: dict[str, Callable[..., Array]] = {
    "": lax.scatter,
    "ADD": lax.scatter_add,
    "MUL": lax.scatter_mul,
    "MINIMUM": lax.scatter_min,
    "MAXIMUM": lax.scatter_max,
}


@contextmanager
def _checked_by_lax(*sizes: Sequence[int]) -> Iterator[None]:
    """These options are `lax`'s own arguments, so its complaints about them are about the file."""
    Limit.AXIS.check(max((abs(n) for each in sizes for n in each), default=0))
    try:
        yield
    except (TypeError, ValueError, IndexError) as error:
        raise Error(f"has options that do not fit its inputs ({error})") from None


def _with_vectors_last(indices: Array, axis: int) -> Array:
    return indices[..., None] if axis == indices.ndim else jnp.moveaxis(indices, axis, -1)


def _reduced(x: Array, start: Array, name: str, *window: Sequence[int]) -> Array:
    """`window` is its size, strides and dilations. It goes an axis at a time, by slices.

    `lax.reduce_window` has no gradient for a dilated maximum, or from a start that is not neutral.
    """
    require(
        all(len(each) == x.ndim and min(each, default=1) > 0 for each in window),
        "needs a positive window",
    )
    for axis, (size, stride, dilation) in enumerate(zip(*window)):
        count = max((x.shape[axis] - (size - 1) * dilation - 1) // stride + 1, 0)
        Limit.CELLS.check(count * size)
        places = np.arange(count)[:, None] * stride + np.arange(size) * dilation
        x = _REDUCERS[name](jnp.take(x, places, axis), axis + 1)
    return _REDUCERS[name](jnp.stack(jnp.broadcast_arrays(x, start.reshape(()))), 0).astype(x.dtype)


class DILATE(Movement):
    def compute(self, x: Array, dilations: Index, value: Array) -> Array:
        with _checked_by_lax(steps := vector(dilations, x.ndim)):
            return lax.pad(
                x, value.reshape(()).astype(x.dtype), [(0, 0, step - 1) for step in steps]
            )


class STABLEHLO_PAD(Movement):
    edge_padding_low: tuple[int, ...] = ()
    edge_padding_high: tuple[int, ...] = ()
    interior_padding: tuple[int, ...] = ()

    def compute(self, x: Array, value: Array) -> Array:
        widths = self.edge_padding_low, self.edge_padding_high, self.interior_padding
        with _checked_by_lax(*widths):
            return lax.pad(x, value.reshape(()).astype(x.dtype), list(zip(*widths)))


class STABLEHLO_GATHER(Movement):
    offset_dims: tuple[int, ...] = ()
    collapsed_slice_dims: tuple[int, ...] = ()
    start_index_map: tuple[int, ...] = ()
    index_vector_dim: int = 0
    slice_sizes: tuple[int, ...] = ()

    def compute(self, x: Array, indices: Index) -> Array:
        axes = lax.GatherDimensionNumbers(
            self.offset_dims, self.collapsed_slice_dims, self.start_index_map
        )
        with _checked_by_lax():
            starts = _with_vectors_last(indices, self.index_vector_dim)
            return lax.gather(x, starts, axes, self.slice_sizes, mode="clip")


class REDUCE_WINDOW(Operator):
    reduce_function: int = 0

    def compute(
        self, x: Array, start: Array, window: Index, strides: Index, dilations: Index
    ) -> Array:
        require(0 < self.reduce_function <= len(_REDUCERS), "has an unknown function")
        name = list(_REDUCERS)[self.reduce_function - 1]
        size, step, dilation = (vector(each, x.ndim) for each in (window, strides, dilations))
        with _checked_by_lax(size, step, dilation):
            return _reduced(x, start, name, size, step, dilation)


class _Combining(Calling, abstract=True):
    """As in LiteRT, its subgraph is not run, but recognised by its one operator."""

    @property
    def function(self) -> str:
        kinds = " ".join(node.op.kind for _, graph in self.subgraphs for node in graph.nodes)
        return kinds.removeprefix("STABLEHLO_").replace("MULTIPLY", "MUL")

    def run(self, functions: Mapping[str, Any], xs: list[Any]) -> Sequence[Any]:
        return [self.compute(*xs)]


class STABLEHLO_REDUCE_WINDOW(_Combining):
    window_dimensions: tuple[int, ...] = ()
    window_strides: tuple[int, ...] = ()
    base_dilations: tuple[int, ...] = ()
    window_dilations: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()

    def check(self) -> None:
        Operator.check(self)
        require(self.function in _REDUCERS, "needs a subgraph of one simple operator")

    def compute(self, x: Array, start: Array) -> Array:
        ones, edges = (1,) * x.ndim, self.padding or (0, 0) * x.ndim
        steps, spread = self.window_strides or ones, self.base_dilations or ones
        with _checked_by_lax(self.window_dimensions, steps, spread, edges, self.window_dilations):
            x = lax.pad(
                x,
                start.reshape(()).astype(x.dtype),
                list(zip(edges[::2], edges[1::2], np.subtract(spread, 1).tolist())),
            )
            return _reduced(
                x,
                start,
                self.function,
                self.window_dimensions,
                steps,
                self.window_dilations or ones,
            )


class STABLEHLO_SCATTER(_Combining):
    update_window_dims: tuple[int, ...] = ()
    inserted_window_dims: tuple[int, ...] = ()
    scatter_dims_to_operand_dims: tuple[int, ...] = ()
    index_vector_dim: int = 0
    unique_indices: bool = False

    def check(self) -> None:
        Operator.check(self)
        require(
            self.subgraphs and self.function in _SCATTERS,
            "needs a subgraph of one simple operator, or of none",
        )

    def compute(self, x: Array, indices: Index, updates: Array) -> Array:
        axes = lax.ScatterDimensionNumbers(
            self.update_window_dims, self.inserted_window_dims, self.scatter_dims_to_operand_dims
        )
        with _checked_by_lax():
            starts = _with_vectors_last(indices, self.index_vector_dim)
            return _SCATTERS[self.function](
                x, starts, updates, axes, unique_indices=self.unique_indices, mode="drop"
            )
