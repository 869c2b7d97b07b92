"""What the executor knows of an operation, whichever file format it came from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxnn.errors import Error
from jaxnn.grid import Grid
from jaxnn.tensor import Tensor

T = TypeVar("T")
Shape = tuple[int, ...]
Weights = Mapping[str, Array]
NetWeights = Mapping[str, Weights]
Resizing = tuple[tuple[int, int], ...]
"""How a new head changes a blob: old and new sizes, the head's first and the blob's own last."""


class Layout(Enum):
    """The order of a blob's axes: the file's, or with the file's first axis moved to the end."""

    FILE = auto()
    CHANNELS_LAST = auto()

    def axis(self, axis: int, rank: int) -> int:
        """Where one of the file's axes is found."""
        return (axis if self is Layout.FILE else axis - 1) % rank

    def arrange(self, per_axis: Sequence[T]) -> tuple[T, ...]:
        """Reorders something that is given for each of the file's axes."""
        return tuple(per_axis) if self is Layout.FILE else (*per_axis[1:], per_axis[0])

    def file_shape(self, shape: Shape) -> Shape:
        """The inverse of `arrange`, for a shape."""
        return shape if self is Layout.FILE else (shape[-1], *shape[:-1])

    def convert(self, x: Array, to: "Layout", *, batched: bool = False) -> Array:
        if self is to:
            return x
        first = int(batched)
        return jnp.moveaxis(x, first, -1) if self is Layout.FILE else jnp.moveaxis(x, -1, first)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """Marks an input whose first axis is ncnn's own batch axis.

    It is the counterpart of `ncnn.Mat(array, batch_index=0)`, for models that mix the samples of
    a batch. For independent samples, use `jax.vmap`.
    """

    data: Array


class Role(Enum):
    """What a weight is for, which decides its Flax variable type."""

    TRAINABLE = auto()
    STATISTIC = auto()
    CONSTANT = auto()
    WEIGHT_SCALE = auto()
    ACTIVATION_SCALE = auto()


@dataclass(frozen=True)
class WeightSpec:
    """One array that an operation stores."""

    name: str
    stored_shape: Shape
    """The shape in the file."""
    axes: tuple[int, ...] | None = None
    """The transposition from the stored shape to the one that the operation computes with."""
    tagged: bool = False
    """Whether the file says how it is stored. Otherwise it is bare float32."""
    role: Role = Role.TRAINABLE
    mean: float = 0.0
    std: float = 0.1
    fan_in: float | None = None
    """For a kernel, the number of terms in each sum. It replaces `std` for random weights."""
    grid: Grid | None = None
    in_bytes: bool = False
    """Whether the file has it as bare int8, with no tag and no scale."""

    @property
    def order(self) -> tuple[int, ...]:
        return self.axes or tuple(range(len(self.stored_shape)))

    @property
    def shape(self) -> Shape:
        return tuple(self.stored_shape[axis] for axis in self.order)


@dataclass(frozen=True, kw_only=True)
class Op:
    """An operation and its settings: hashable, and without arrays.

    An `Error` from one of its methods need not name the layer or the input shapes. Its message
    continues the sentence "layer 'name' (Type) ...".
    """

    needs: ClassVar[Layout | None] = Layout.FILE
    """The layout of the inputs and outputs. None takes either, and keeps it."""
    casts_inputs: ClassVar[bool] = True
    """Whether inputs are first converted to the float type that the net computes in."""
    takes_batches: ClassVar[bool] = False
    """Whether it gets and returns `Batch` itself, instead of being mapped over the samples."""
    is_softmax: ClassVar[bool] = False
    only_moves: ClassVar[bool] = False
    """Whether its outputs are the cells of its inputs, rearranged."""
    only_converts: ClassVar[bool] = False
    """Whether its output is its input, in another encoding."""

    selects: ClassVar[bool] = False
    """Whether it picks among candidates, so that a small change can give quite other rows."""

    num_outputs: int = 1

    @property
    def kind(self) -> str:
        """The name of the type, as the file has it."""
        return type(self).__name__

    @property
    def obstacle(self) -> str | None:
        """For an operation that cannot run, the reason."""
        return None

    def weights(self) -> Iterator[WeightSpec]:
        """The stored arrays, in the file's order."""
        return iter(())

    def caches(self, inputs: Sequence[str]) -> Sequence[str]:
        """Those of the inputs that may be left out, and are then empty."""
        return ()

    def tensors(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """In a typed format, what the file declares about the inputs and the outputs."""
        return (), ()

    def fed(self, inputs: Sequence[Tensor]) -> Self:
        """The operation for inputs that are encoded otherwise."""
        return self

    def giving(self, outputs: Sequence[Tensor]) -> Self:
        """The operation with outputs that are encoded otherwise."""
        return self

    @property
    def is_quantized(self) -> bool:
        """Whether it rounds by scales of its own, and not by those of its tensors."""
        return False

    def gives_int8(self, takes_int8: bool) -> bool:
        """Whether its outputs hold steps, given whether its first input does."""
        return takes_int8 and self.only_moves

    def on_int8(self) -> "Op":
        """The operation for a first input that holds steps."""
        return self

    def quantized(self) -> Self | None:
        """The operation in int8, if it has such a form."""
        return None

    def dequantized(self) -> "Op":
        """The operation in floats."""
        return self

    def skeleton(self) -> "Op":
        """What a summary traces for shapes and FLOPs: in floats, and equal for like layers."""
        return self.dequantized()

    def data_inputs(self, inputs: Sequence[str]) -> Sequence[str]:
        """Those of the inputs whose values matter, and not only their shapes."""
        return inputs

    @property
    def features(self) -> int:
        """For an operation that can be a head, its number of outputs. Otherwise 0."""
        return 0

    def with_features(self, count: int) -> Self:
        raise NotImplementedError

    def following(
        self, changes: Sequence[Resizing], widths: Sequence[int | None]
    ) -> tuple[Self, Sequence[Resizing]]:
        """The operation for inputs that a new head has changed, and the change of each output.

        `widths` has the old number of channels of each input, where that is known.
        """
        if any(self.weights()):
            raise Error("has weights whose size cannot follow a new head")
        return self, [next(filter(None, changes))] * self.num_outputs

    def conform(self, *shapes: Any, **_: Any) -> Sequence[Shape]:
        """Checks the input shapes, and gives those to reshape the inputs to, all in file order."""
        return shapes

    def arranged(self, layout: Layout) -> Self:
        """The same operation, for inputs in the given layout."""
        return self

    def preparation(self, *shapes: Shape) -> Callable[[Weights], Weights] | None:
        """A hashable function that does, once, work that depends on the weights alone."""
        return None

    def output_power(self, *powers: float) -> float:
        """With random weights, about what mean square the output has, given the inputs'."""
        return 1.0 if any(spec.fan_in for spec in self.weights()) else max(powers, default=1.0)

    def __call__(self, weights: Weights, *inputs: Any, **_: Any) -> Any:
        """The output, or a tuple of at least `num_outputs` of them."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class AxisOp(Op):
    """An operation that works in either layout by translating its axes."""

    needs: ClassVar[Layout | None] = None

    layout: Layout = Layout.FILE

    def arranged(self, layout: Layout) -> Self:
        return replace(self, layout=layout)
