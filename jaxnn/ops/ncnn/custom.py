"""Layer types that ncnn does not have, and that applications register with it."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

from jax import Array

from jaxnn.core import Weights, WeightSpec
from jaxnn.errors import Error
from jaxnn.ops.custom import DEFINITIONS, UNKNOWN, Definition, WeightShapes
from jaxnn.ops.ncnn.declaration import LAYER_TYPES, MANY, Complaint, Layer, Params
from jaxnn.ops.ncnn.reshaping import YoloV5Focus

Function = TypeVar("Function", bound=Callable[..., Any])


def register_layer(
    name: str, *, weights: WeightShapes | None = None, tagged: Collection[str] = ()
) -> Callable[[Function], Function]:
    """A decorator that gives a custom layer type its JAX function, for nets loaded afterwards.

    The function takes the input blobs in ncnn's axis order, and returns one array or a tuple. If
    it has an argument `params`, that gets the layer's `{id: value}`; likewise `weights`.
    For a TFLite operator, it takes every operand, stored or not, and `params` is the dict in the
    operator's custom options, or their bytes if they are no FlexBuffer.

    Args:
        name: The type, as the file spells it. In a `.param.bin`, custom type 0 is "Custom0".
        weights: From the parameters to `{name: shape}`, in the order of the `.bin`.
        tagged: The weights that are read with `mb.load(size, 0)`. The others are bare float32.

    >>> @register_layer("Gain", weights=lambda params: {"gain": (params[0],)})
    ... def gain(x, weights):
    ...     return x * weights["gain"][:, None, None]
    """
    if not isinstance(name, str):
        raise Error('register_layer needs the name of the type: @register_layer("MyLayer")')
    if name in LAYER_TYPES:
        raise Error(f"{name!r} is one of ncnn's own layer types, and cannot be replaced")

    def register(function: Function) -> Function:
        DEFINITIONS[name] = Definition(function, weights, frozenset(tagged))
        return function

    return register


class Custom(Layer):
    """A layer of a registered type or, without a definition, an opaque one."""

    type_name: str
    definition: Definition | None

    @property
    def kind(self) -> str:
        return self.type_name

    @property
    def unsupported(self) -> str | None:
        return None if self.definition else UNKNOWN

    def arity(self) -> range:
        return range(MANY + 1)

    def weights(self) -> Iterator[WeightSpec]:
        if self.definition and self.definition.weights:
            try:
                shapes = self.definition.weights(dict(self.params))
            except KeyError as error:
                raise Error(f"lacks parameter {error}, which its weights depend on") from error
            for name, shape in shapes.items():
                yield WeightSpec(name, tuple(shape), tagged=name in self.definition.tagged)

    def __call__(self, weights: Weights, *xs: Array) -> Any:
        assert self.definition
        return self.definition(xs, params=dict(self.params), weights=weights)


def create_layer(
    kind: str, params: Params, num_inputs: int, num_outputs: int, complain: Complaint
) -> Layer:
    """The layer of the named type, be it ncnn's own, registered or unknown."""
    arguments = params, num_inputs, num_outputs, complain
    if kind in LAYER_TYPES:
        return LAYER_TYPES[kind].from_params(*arguments)
    if kind == YoloV5Focus.__name__ and kind not in DEFINITIONS:
        return YoloV5Focus.from_params(*arguments)
    return Custom.from_params(*arguments, type_name=kind, definition=DEFINITIONS.get(kind))
