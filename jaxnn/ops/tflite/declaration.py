"""How a TFLite operator is declared. Readers, writers and docs follow from it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from functools import cache, cached_property, lru_cache
from typing import Any, ClassVar, Self, cast, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.core import BLOB_SCALE, Op, Role, Shape, Source, Tensor, Weights, WeightSpec
from jaxnn.core.named_calls import named_call
from jaxnn.errors import Error, require
from jaxnn.layers import cpu
from jaxnn.layers.activation import clip, finite
from jaxnn.layers.arithmetic import widened
from jaxnn.layers.integer.rounding import rounded, straight_through
from jaxnn.layers.shapes import broadcast
from jaxnn.ops.tflite.operands import data_operands

OPERATORS: dict[str, type["Operator"]] = {}


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    RELU_N1_TO_1 = 2
    RELU6 = 3
    TANH = 4
    SIGN_BIT = 5


BOUNDS = {Activation.RELU: (0, np.inf), Activation.RELU_N1_TO_1: (-1, 1), Activation.RELU6: (0, 6)}
_UNBOUNDED = -np.inf, np.inf


@dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclass(frozen=True, kw_only=True)
class Operator(Op):
    """The base of TFLite's operators. A subclass with a public name is the operator of that name.

    Its fields are the options that it uses. `compute` is its function of real numbers, and takes
    every operand, stored or not. `integers`, if it has one, is LiteRT's kernel, on the
    integers less their zero points.
    """

    casts_inputs = False
    broadcasts: ClassVar[bool] = False
    only_moves: ClassVar[bool] = False
    """Whether its outputs are the elements of its inputs, rearranged."""
    trained: ClassVar[Mapping[int, str]] = {}
    """The names of the operands that are trainable where they are stored, by position."""
    kernel_axes: ClassVar[Mapping[int, tuple[int, ...]]] = {}
    """The transpositions that give operands Flax's order."""
    neutral: ClassVar[float] = 0.0
    """The value of a stored operand that leaves the other as it is: 0 in a sum, 1 in a product."""
    gives_data: ClassVar[bool] = True
    """Whether its first result has the type of its data operands."""
    looks_up: ClassVar[bool] = False
    """Whether it computes integers by looking them up in a table."""
    saturates: ClassVar[bool] = False
    """Whether a float result ends at the largest float, instead of becoming infinite."""

    operands: tuple[Tensor | None, ...]
    results: tuple[Tensor, ...]
    intermediates: tuple[Tensor, ...] = ()

    def __init_subclass__(cls, abstract: bool = False) -> None:
        dataclass(frozen=True, kw_only=True, repr=False)(cls)
        if not abstract:
            OPERATORS[cls.__name__] = cls

    @classmethod
    def of(cls, *operands: Tensor | np.ndarray | None, **options: Any) -> Self:
        """The operator with options by name, as in `ADD.of(Tensor((2,)), ones, ...)`.

        A `Tensor` stands for an input of the node, and an array is stored. `results` has the types
        of the outputs, by default that of the first operand. Their shapes are found on saving.
        """
        typed = tuple(Tensor.stored(x) if isinstance(x, np.ndarray) else x for x in operands)
        results = tuple(options.pop("results", None) or [Tensor(()).with_encoding_of(typed[0])])  # type: ignore[arg-type]
        op = cls(operands=typed, results=results, num_outputs=len(results), **options)
        op.check()
        return op

    @classmethod
    def options(cls) -> list[str]:
        return _options(cast(Any, cls))

    @classmethod
    def biases(cls) -> list[int]:
        """The positions of the operands that may be quantised to 32 bits or more."""
        return [index for index, name in cls.trained.items() if name.endswith("bias")]

    @classmethod
    def parse_custom_options(cls, data: bytes) -> dict[str, Any]:
        return {}

    def custom_options(self) -> bytes:
        """The inverse of `parse_custom_options`, for an operator that is not built into LiteRT."""
        return b""

    def check(self) -> None:
        """Refuses operands and options that contradict each other."""
        data = data_operands(self.compute, self.operands)
        data += self.results[:1] if self.gives_data else ()
        require(len({t.is_real for t in data}) < 2, "mixes real numbers and others")
        if self.is_integer and type(self).integers not in (Operator.integers, Movement.integers):
            require(all(len(t.scales) == 1 for t in data), "needs one scale for each operand")
        for index, axes in self.kernel_axes.items():
            if (kernel := self.operand(index)) and len(kernel.shape) != len(axes):
                raise Error(f"needs a kernel of {len(axes)} axes, not {kernel.shape}")

    def check_shapes(self, *xs: Any, **_: Any) -> None:
        """Refuses the shapes of operands, for `compute` and `integers` alike."""

    def operand(self, index: int) -> Tensor | None:
        return self.operands[index] if index < len(self.operands) else None

    @cached_property
    def ins(self) -> Sequence[Any]:
        """The operands as `compute` gets them."""
        axes = self.kernel_axes
        return [
            t.transposed(axes[i]) if t and i in axes else t for i, t in enumerate(self.operands)
        ]

    @property
    def out(self) -> Tensor:
        return self.results[0]

    @cached_property
    def stored(self) -> dict[int, str]:
        """The names of the operands that are weights, by position. Indices and sizes never are."""
        found = (
            i for i, t in enumerate(self.operands) if t and t.source is Source.STORED and t.is_real
        )
        return {i: self.trained.get(i, f"input{i}") for i in found}

    @cached_property
    def stored_types(self) -> dict[str, Tensor]:
        """By the name of the weight."""
        return {name: self.ins[index] for index, name in self.stored.items()}

    def weights(self) -> Iterator[WeightSpec]:
        for index, name in self.stored.items():
            shape = self.operands[index].shape  # type: ignore[union-attr]
            yield _spec(cast(Any, type(self)), index, name, shape)

    @property
    def computed(self) -> list[Tensor]:
        """The operands that are the node's inputs."""
        return [t for t in self.operands if t and t.source is Source.COMPUTED]

    def with_operand(self, index: int, **changes: Any) -> Self:
        operands = list(self.operands)
        operands[index] = replace(operands[index], **changes)  # type: ignore[type-var]
        return replace(self, operands=tuple(operands))

    @property
    def bounds(self) -> tuple[float, float]:
        return _UNBOUNDED

    @cached_property
    def is_integer(self) -> bool:
        return any(t.quantized for t in (*self.computed, *self.results))

    def compute(self, *xs: Any, **_: Any) -> Any:
        raise NotImplementedError

    def integers(self, *centered: Any, **_: Any) -> Any:
        """By default, where LiteRT has no integer kernel, the real result rounded."""
        xs = (t.real(q) if t and t.quantized else q for t, q in zip(self.ins, centered))
        pairs = zip(self.results, several(self.compute(*xs)))
        return tuple(t.centered(y) if t.quantized else y for t, y in pairs)

    def __call__(self, weights: Weights, *inputs: Any) -> Any:
        # Arithmetic on shapes is done at once, so that later operators get static sizes.
        known = all(isinstance(x, np.ndarray) for x in inputs)
        if known and all(self.ins[index].data for index in self.stored) and not self.is_integer:
            with jax.ensure_compile_time_eval():
                return tuple(map(np.asarray, self._real(*self._arguments({}, inputs))))
        if self.is_integer and BLOB_SCALE in weights:
            return self._simulated(weights, inputs)
        if self.is_integer:
            prepared = {key: x for key, x in weights.items() if key.endswith("_integers")}
            count = len(xs := self._arguments(weights, inputs))
            return straight_through(
                lambda *xs: self._exact(*xs[:count], **dict(zip(prepared, xs[count:]))),
                lambda *xs: self._smooth(*xs[:count]),
                *xs,
                *prepared.values(),
            )
        return self._real(*self.real_arguments(weights, inputs))

    def real_arguments(self, weights: Weights, inputs: Sequence[Any]) -> list[Any]:
        """Every operand, with quantised weights rounded as they are stored."""
        xs = self._arguments(weights, inputs)
        for index, name in self.stored.items():
            if self.ins[index].quantized and self.ins[index].bits < 32 and name in weights:
                xs[index] = self.ins[index].fake_quantize(xs[index])
        return xs

    def _arguments(self, weights: Weights, inputs: Sequence[Any]) -> list[Any]:
        pending, xs = iter(inputs), list[Any]()
        for index, tensor in enumerate(self.operands):
            if tensor is None or tensor.source in (Source.STATE, Source.SCRATCH):
                xs.append(None)
            elif self.stored.get(index) in weights:
                xs.append(weights[self.stored[index]])
            else:
                x = next(pending) if tensor.source is Source.COMPUTED else _constant(tensor)
                xs.append(x.transpose(self.kernel_axes[index]) if index in self.kernel_axes else x)
        self.check_shapes(*xs)
        return xs

    def _real(self, *xs: Any) -> tuple[Any, ...]:
        ys = several((widened(self.compute) if self.broadcasts else self.compute)(*xs))
        low, high = self.bounds
        if self.saturates and high == np.inf and jnp.issubdtype(ys[0].dtype, jnp.floating):
            ys = named_call("finite", finite, ys[0]), *ys[1:]
        if self.bounds == _UNBOUNDED:
            return ys
        return clip(ys[0], low, None if high == np.inf else high).astype(ys[0].dtype), *ys[1:]

    def _simulated(self, weights: Weights, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """With a scale that trains. Its derivative is that of Esser et al., arXiv:1902.08153."""
        ys, scale = self._real(*self.real_arguments(weights, inputs)), weights[BLOB_SCALE]
        return tuple(
            rounded(y * (1 / scale), *t.limits()) * scale if t.quantized else y
            for t, y in zip(self.results, ys)
        )

    def _smooth(self, *xs: Any) -> tuple[Any, ...]:
        def clamped(tensor: Tensor, y: Array) -> Array:
            low, high = tensor.limits()
            return jnp.clip(y, tensor.real(low - 0.5), tensor.real(high + 0.5)).astype(jnp.float32)

        return tuple(
            clamped(t, y) if t.quantized else y for t, y in zip(self.results, self._real(*xs))
        )

    def _exact(self, *xs: Any, **prepared: Array) -> tuple[Any, ...]:
        def on_integers(tensor: Tensor | None, x: Any) -> Any:
            if x is None or not tensor or not tensor.quantized:
                return x
            if tensor.bits > 16:
                return tensor.bias_sum(x)
            return tensor.recovered(x) if tensor.source is Source.COMPUTED else tensor.centered(x)

        ys = several(self.integers(*map(on_integers, self.ins, xs), **prepared))
        reals = tuple(
            t.real(jnp.clip(y, *t.limits(*self.bounds))) if t.quantized else y
            for t, y in zip(self.results, ys)
        )
        # Fused across operators, the many small steps take XLA exponential time to compile.
        # A product with a kernel or a table ends the fusion by itself.
        return reals if self.kernel_axes or self.looks_up else cpu.stored(reals)


@cache
def _options(kind: type[Operator]) -> list[str]:
    inherited = {f.name for f in fields(Operator)}
    return [f.name for f in fields(kind) if f.name not in inherited]


@lru_cache(maxsize=4096)
def _spec(kind: type[Operator], index: int, name: str, shape: Shape) -> WeightSpec:
    axes = kind.kernel_axes.get(index)
    role = Role.TRAINABLE if index in kind.trained else Role.CONSTANT
    fan_in = math.prod(shape[axis] for axis in axes[:-1]) if axes else None
    return WeightSpec(name, shape, axes, role=role, mean=kind.neutral, fan_in=fan_in)


def several(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def _constant(tensor: Tensor) -> np.ndarray:
    """A stored operand's values in 32 bits."""
    if tensor.is_real:
        return tensor.dequantize(tensor.values).astype(np.float32)
    if tensor.dtype == "int64":
        return tensor.values.clip(-(2**31), 2**31 - 1).astype(np.int32)
    return tensor.values.astype(tensor.held_as, copy=False)


class Broadcasting(Operator, abstract=True):
    broadcasts = True

    def check_shapes(self, *xs: Array) -> None:
        broadcast(*(x.shape for x in xs))


class Fused(Operator, abstract=True):
    """An operator whose result is clamped by a fused activation."""

    saturates = True  # Without an activation, LiteRT clamps to the range of the type.

    fused_activation_function: int = Activation.NONE

    @property
    def bounds(self) -> tuple[float, float]:
        return BOUNDS.get(self.fused_activation_function, _UNBOUNDED)  # type: ignore[call-overload]


class Movement(Operator, abstract=True):
    """Picks or rearranges elements. On integers, it never rescales them."""

    only_moves = True

    @cached_property
    def is_integer(self) -> bool:
        reals = [
            t for t in (*self.operands, *self.results) if t and t.is_real and not t.dequantized
        ]
        alike = all(t.encodes_like(reals[0]) for t in reals) and self.bounds == _UNBOUNDED
        return self.out.quantized and not alike

    def integers(self, *centered: Any, **_: Any) -> Any:
        raw = (
            (q + t.zero_point).astype(jnp.float32) if t and t.quantized else q
            for t, q in zip(self.ins, centered)
        )
        ys = zip(self.results, several(self.compute(*raw)))
        return tuple(y - t.zero_point if t.quantized else y for t, y in ys)
