"""How a TFLite operator is declared. Readers, writers and docs follow from it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.errors import Error, require
from jaxnn.layers import cpu
from jaxnn.layers.activation import clip, finite
from jaxnn.layers.quantization import straight_through
from jaxnn.layers.shapes import broadcast
from jaxnn.op import Op, Resizing, Role, Weights, WeightSpec
from jaxnn.ops.tflite.operands import data_operands
from jaxnn.tensor import Source, Tensor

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
    every operand, stored or not. `integers`, if it has one, is LiteRT's kernel on quantised steps.
    """

    casts_inputs = False
    trained: ClassVar[Mapping[int, str]] = {}
    """The names of the operands that are trainable where they are stored, by position."""
    kernel_axes: ClassVar[Mapping[int, tuple[int, ...]]] = {}
    """The transpositions that give operands Flax's order."""
    neutral: ClassVar[float] = 0.0
    """The value of a stored operand that changes nothing."""
    gives_data: ClassVar[bool] = True
    """Whether its first result has the type of its data operands."""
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
    def options(cls) -> list[str]:
        inherited = {f.name for f in fields(Operator)}
        return [f.name for f in fields(cls) if f.name not in inherited]

    @classmethod
    def custom_options(cls, data: bytes) -> dict[str, Any]:
        return {}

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
        """The names of the operands that are weights, by position. Indices and sizes are none."""
        found = (
            i for i, t in enumerate(self.operands) if t and t.source is Source.STORED and t.is_real
        )
        return {i: self.trained.get(i, f"input{i}") for i in found}

    def weights(self) -> Iterator[WeightSpec]:
        for index, name in self.stored.items():
            tensor = self.ins[index]
            is_kernel = index in self.kernel_axes
            yield WeightSpec(
                name,
                self.operands[index].shape,  # type: ignore[union-attr]
                self.kernel_axes.get(index),
                role=Role.TRAINABLE if index in self.trained else Role.CONSTANT,
                mean=self.neutral,
                fan_in=int(np.prod(tensor.shape[:-1])) if is_kernel else None,
            )

    def tensors(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        return [t for t in self.operands if t and t.source is Source.COMPUTED], self.results

    def with_operand(self, index: int, **changes: Any) -> Self:
        operands = list(self.operands)
        operands[index] = replace(operands[index], **changes)  # type: ignore[type-var]
        return replace(self, operands=tuple(operands))

    def fed(self, inputs: Sequence[Tensor]) -> Self:
        pending, was = iter(inputs), self.tensors()[0]
        operands = (
            next(pending) if t and t.source is Source.COMPUTED else t for t in self.operands
        )
        kept = self.only_moves and was and all(was[0].encodes_like(t) for t in self.results)
        results = (t.with_encoding_of(inputs[0]) if kept else t for t in self.results)
        return replace(self, operands=tuple(operands), results=tuple(results))

    def giving(self, outputs: Sequence[Tensor]) -> Self:
        return replace(self, results=tuple(outputs))

    def dequantized(self) -> Self:
        def plain(t: Tensor) -> Tensor:
            data = t.real(t.values - t.zero_point).tobytes() if t.quantized and t.data else t.data
            return (
                replace(t.with_encoding_of(Tensor(())), data=data, dequantized=False)
                if t.quantized
                else t
            )

        operands = tuple(t and plain(t) for t in self.operands)
        return replace(
            self, operands=operands, results=tuple(map(plain, self.results)), intermediates=()
        )

    def skeleton(self) -> Self:
        def bare(t: Tensor) -> Tensor:
            return replace(t, name=b"", sample=b"")

        op = self.dequantized()
        operands = tuple(t and bare(t) for t in op.operands)
        return replace(op, operands=operands, results=tuple(map(bare, op.results)))

    def following(
        self, changes: Sequence[Resizing], widths: Sequence[int | None]
    ) -> tuple[Self, Sequence[Resizing]]:
        change = next(filter(None, changes))
        (old, new), op = change[-1], self
        for index in self.stored:
            if (tensor := self.ins[index]).shape[-1:] == (old,):
                op = op.with_operand(index, shape=(*tensor.shape[:-1], new), data=b"")
        return op, [change] * self.num_outputs

    @property
    def bounds(self) -> tuple[float, float]:
        return _UNBOUNDED

    @cached_property
    def is_integer(self) -> bool:
        return any(t.quantized for side in self.tensors() for t in side)

    def compute(self, *xs: Any, **_: Any) -> Any:
        raise NotImplementedError

    def integers(self, *steps: Any, **_: Any) -> Any:
        """By default, where LiteRT has no integer kernel, the real result rounded."""
        xs = (t.real(q) if t and t.quantized else q for t, q in zip(self.ins, steps))
        pairs = zip(self.results, _several(self.compute(*xs)))
        return tuple(t.steps(y) if t.quantized else y for t, y in pairs)

    def __call__(self, weights: Weights, *inputs: Any) -> Any:
        # Arithmetic on shapes is done at once, so that later operators get static sizes.
        known = all(isinstance(x, np.ndarray) for x in inputs)
        if known and all(self.ins[index].data for index in self.stored) and not self.is_integer:
            with jax.ensure_compile_time_eval():
                return tuple(map(np.asarray, self._real(*self._arguments({}, inputs))))
        xs = self._arguments(weights, inputs)
        if self.is_integer:
            return straight_through(self._exact, self._smooth, *xs)
        for index in self.stored:
            xs[index] = (
                self.ins[index].snapped(xs[index]) if self.ins[index].quantized else xs[index]
            )
        return self._real(*xs)

    def _arguments(self, weights: Weights, inputs: Sequence[Any]) -> list[Any]:
        pending, xs = iter(inputs), list[Any]()
        for index, tensor in enumerate(self.operands):
            if tensor is None or tensor.source is Source.STATE:
                xs.append(None)
            elif self.stored.get(index) in weights:
                xs.append(weights[self.stored[index]])
            else:
                x = next(pending) if tensor.source is Source.COMPUTED else _narrowed(tensor)
                xs.append(x.transpose(self.kernel_axes[index]) if index in self.kernel_axes else x)
        self.check_shapes(*xs)
        return xs

    def _real(self, *xs: Any) -> tuple[Any, ...]:
        ys = _several(self.compute(*xs))
        low, high = self.bounds
        if self.saturates and high == np.inf and jnp.issubdtype(ys[0].dtype, jnp.floating):
            ys = finite(ys[0]), *ys[1:]
        if self.bounds == _UNBOUNDED:
            return ys
        return clip(ys[0], low, None if high == np.inf else high).astype(ys[0].dtype), *ys[1:]

    def _smooth(self, *xs: Any) -> tuple[Any, ...]:
        def held(tensor: Tensor, y: Array) -> Array:
            low, high = tensor.limits()
            return jnp.clip(y, tensor.real(low - 0.5), tensor.real(high + 0.5)).astype(jnp.float32)

        return tuple(
            held(t, y) if t.quantized else y for t, y in zip(self.results, self._real(*xs))
        )

    def _exact(self, *xs: Any) -> tuple[Any, ...]:
        def steps(tensor: Tensor | None, x: Any) -> Any:
            if x is None or not tensor or not tensor.quantized:
                return x
            return tensor.wide_steps(x) if tensor.bits > 16 else tensor.steps(x)

        def run(*xs: Any) -> tuple[Any, ...]:
            ys = zip(self.results, _several(self.integers(*map(steps, self.ins, xs))))
            return tuple(
                t.real(jnp.clip(y, *t.limits(*self.bounds))) if t.quantized else y for t, y in ys
            )

        # Fused across operators, the many small steps take XLA exponential time to compile. A
        # product with a kernel ends a fusion by itself.
        return run(*xs) if self.kernel_axes else cpu.unfused(lambda: run(*xs))


def _several(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def _narrowed(tensor: Tensor) -> np.ndarray:
    if tensor.is_real:
        values = tensor.values
        return (
            tensor.real(values - tensor.zero_point)
            if tensor.quantized
            else values.astype(np.float32)
        )
    return (
        tensor.values.clip(-(2**31), 2**31 - 1).astype(np.int32)
        if tensor.bits > 32
        else tensor.values
    )


class Broadcasting(Operator, abstract=True):
    def check_shapes(self, *xs: Array) -> None:
        broadcast(*(x.shape for x in xs))


class Fused(Operator, abstract=True):
    """An operator whose result is clamped by a fused activation."""

    saturates = True  # Without an activation, LiteRT clamps to the range of the type.

    fused_activation_function: int = Activation.NONE

    @property
    def bounds(self) -> tuple[float, float]:
        return BOUNDS.get(self.fused_activation_function, _UNBOUNDED)  # type: ignore[call-overload]

    def dequantized(self) -> Self:
        op = super().dequantized()
        if self.fused_activation_function or not self.out.quantized or self.only_moves:
            return op
        # Converters drop a ReLU that the range of the integers already applies.
        low, high = map(self.out.real, self.out.limits())
        activation = Activation.RELU6 if abs(high - 6) < 0.05 else Activation.RELU
        return replace(op, fused_activation_function=activation) if low == 0 else op


class Movement(Operator, abstract=True):
    """Picks or rearranges cells. On integers, it never rescales them."""

    only_moves = True

    @cached_property
    def is_integer(self) -> bool:
        reals = [
            t for t in (*self.operands, *self.results) if t and t.is_real and not t.dequantized
        ]
        alike = all(t.encodes_like(reals[0]) for t in reals) and self.bounds == _UNBOUNDED
        return self.out.quantized and not alike

    def integers(self, *steps: Any, **_: Any) -> Any:
        raw = (
            (q + t.zero_point).astype(jnp.float32) if t and t.quantized else q
            for t, q in zip(self.ins, steps)
        )
        ys = zip(self.results, _several(self.compute(*raw)))
        return tuple(y - t.zero_point if t.quantized else y for t, y in ys)
