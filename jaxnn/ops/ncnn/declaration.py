"""How an ncnn layer type is declared. Readers, writers, docs and tests follow from it."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum, IntFlag
from functools import cache
from typing import Any, ClassVar, Self, dataclass_transform

from jaxnn.core import Op
from jaxnn.errors import Error, quoted, warn

Ints = tuple[int, ...]
Floats = tuple[float, ...]
Value = int | float | str | Ints | Floats
Params = Mapping[int, Value]
Complaint = Callable[[str], None]

UNSET = -233
"""What ncnn writes for "no value", "the rest" or "from another input"."""
MANY = 2**31
SHAPE_HINTS = 30
"""The id under which any layer may have the shapes of its outputs."""
_FEATURE_MASK = 31
"""The id under which any layer may switch options off for itself."""


class Feature(IntFlag):
    """The bits of that mask."""

    FP16_ARITHMETIC = 1
    FP16_STORAGE = 2
    BF16_STORAGE = 4


LAYER_TYPES: dict[str, type["Layer"]] = {}


@dataclass(frozen=True)
class Param:
    """One `id=value` pair of a layer type."""

    id: int
    default: Any
    like: str | None
    least: int | None
    int8: int
    """For the parameter that switches to int8, the value that ncnn2int8 gives it."""
    type: Any = int

    def read(self, value: Value, complain: Complaint) -> Value | None:
        """The value in this parameter's type, or None where ncnn would take the default."""
        match value:
            case str() if self.type is str:
                return value
            case tuple() if self.type == Floats:
                return tuple(map(float, value))
            case tuple() if self.type == Ints and all(isinstance(x, int) for x in value):
                return value
            case _ if self.type in (str, Ints, Floats):
                wanted = {str: "a string", Ints: "an array of integers", Floats: "an array"}
                raise Error(f"must be {wanted[self.type]}, not {value!r}")
            case tuple():
                raise Error(
                    "must be one number, but has a comma: if that is a decimal comma, "
                    "replace it with a point"
                )
            case str():
                raise Error(f"must be a number, not {value!r}")
            case float() if self.type is not float:
                complain(f"must be an integer, so {value} is ignored, as in ncnn")
                return None
        return float(value) if self.type is float else value

    def check(self, value: Any) -> Any:
        if self.least is not None and value < self.least:
            raise Error(f"must be at least {self.least}, not {value}")
        if isinstance(self.type, type(IntEnum)) and value not in list(self.type):
            raise Error(f"must be one of {list(map(int, self.type))}, not {value}")
        return self.type(value)


def param(
    id: int,
    default: Any = 0,
    *,
    like: str | None = None,
    least: int | None = None,
    int8: int = 0,
) -> Any:
    """Declares a parameter. One that is `like` another has that one's value as its default."""
    return field(metadata={"param": Param(id, default, like, least, int8)})


@dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclass(frozen=True, kw_only=True)
class Layer(Op):
    """The base of ncnn's layer types.

    Each subclass becomes a frozen dataclass. One with an `index`, its number in `.param.bin`
    files, is a type that files can name.
    """

    index: ClassVar[int]

    params: tuple[tuple[int, Value], ...] = ()
    """The pairs to write, including those that the type does not declare."""

    def __init_subclass__(cls, index: int | None = None) -> None:
        dataclass(frozen=True, kw_only=True, repr=False)(cls)
        if index is not None:
            cls.index = index
            LAYER_TYPES[cls.__name__] = cls

    @classmethod
    @cache
    def declared(cls) -> dict[str, Param]:
        found = (f for f in fields(cls) if "param" in f.metadata)
        return {f.name: replace(f.metadata["param"], type=f.type) for f in found}

    @classmethod
    def of(cls, **values: Value) -> Self:
        """The layer with some parameters by name, as in `Convolution.of(num_output=8, ...)`."""
        if unknown := [name for name in values if name not in cls.declared()]:
            raise Error(f"{cls.__name__} has no parameter {quoted(unknown)}")
        params = {cls.declared()[name].id: _plain(value) for name, value in values.items()}
        return cls.from_params(params, None, 1, warn)

    @classmethod
    def from_params(
        cls,
        params: Params,
        num_inputs: int | None,
        num_outputs: int,
        complain: Complaint,
        **settings: Any,
    ) -> Self:
        """The layer that a line of a file describes. Doubts go to `complain`."""
        kept = dict(cls.modernized(params, complain))
        for name, declared in cls.declared().items():
            subject = f"parameter {declared.id} ({name})"
            try:
                value = kept.get(declared.id)
                if value is not None:
                    value = declared.read(value, lambda why, s=subject: complain(f"{s} {why}"))  # type: ignore[misc]
                if value is None:
                    kept.pop(declared.id, None)
                    value = settings[declared.like] if declared.like else declared.default
                else:
                    kept[declared.id] = value
                settings[name] = None if value is None else declared.check(value)
            except Error as error:
                raise Error(f"{subject} {error}") from None
        layer = cls(params=tuple(kept.items()), num_outputs=num_outputs, **settings)
        layer.check()
        if num_inputs is not None and num_inputs not in (arity := layer.arity()):
            most = "or more" if arity.stop > MANY else f"to {arity[-1]}"
            wanted = f"{arity.start} {most}" if len(arity) > 1 else arity.start
            raise Error(f"has {num_inputs} inputs, but takes {wanted}")
        for spec in layer.weights():
            if min(spec.stored_shape) < 1:
                raise Error(f"declares an impossible shape for its {spec.name}: {spec.shape}")
        return layer

    @classmethod
    def modernized(cls, params: Params, complain: Complaint) -> Params:
        """Today's form of parameters that an older converter wrote."""
        return params

    def edited(self, **values: Value) -> Self:
        """The layer with other parameters, and without the shape hints that they outdate."""
        params = {id: value for id, value in self.params if id != SHAPE_HINTS}
        for name, value in values.items():
            declared = self.declared()[name]
            is_real = declared.type in (float, Floats)  # ncnn would read an integer's bits.
            params[declared.id] = declared.read(value, warn) if is_real else value  # type: ignore[assignment]
        return replace(self, params=tuple(params.items()), **values)  # type: ignore[arg-type]

    @property
    def _feature_mask(self) -> int:
        mask = dict(self.params).get(_FEATURE_MASK)
        return mask if isinstance(mask, int) else 0

    @property
    def is_float32(self) -> bool:
        """Whether ncnn runs it in float32 even where its options ask for half precision."""
        return bool(self._feature_mask & Feature.FP16_STORAGE)

    def without(self, features: Feature) -> Self:
        mask = int(self._feature_mask | features)
        return replace(self, params=tuple((dict(self.params) | {_FEATURE_MASK: mask}).items()))

    def check(self) -> None:
        """Refuses parameters that contradict each other."""

    def arity(self) -> range:
        """How many inputs it takes. By default, the signature of `__call__` says so."""
        return _arity(type(self).__call__)


def _plain(value: Value) -> Value:
    """Flags and enums as the integers that a file has."""
    return int(value) if isinstance(value, int) else value


def exactly(count: int) -> range:
    return range(count, count + 1)


def remaining_size(total: int, *sizes: int) -> int:
    """The size that a weight's last unknown axis must have, since files give only the total."""
    known = math.prod(sizes)
    if min(total, known) < 1 or total % known:
        product = " x ".join(map(str, sizes))
        raise Error(f"has {total} weights, which is not a positive multiple of {product}")
    return total // known


@cache
def _arity(method: Callable[..., Any]) -> range:
    _, _, *inputs = inspect.signature(method).parameters.values()
    named = [p for p in inputs if p.kind is p.POSITIONAL_OR_KEYWORD]
    least = sum(p.default is p.empty for p in named)
    return range(least, (len(named) if len(named) == len(inputs) else MANY) + 1)
