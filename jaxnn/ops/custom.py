"""The layer types and operators that applications define themselves."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxnn.errors import Error

WeightShapes = Callable[[Any], Mapping[str, Sequence[int]]]
UNKNOWN = "unknown layer type, which @jaxnn.register_layer(name) can define before loading"


@dataclass(frozen=True)
class Definition:
    function: Callable[..., Any]
    weights: WeightShapes | None
    tagged: frozenset[str]

    def __call__(self, xs: Sequence[Any], **offered: Any) -> Any:
        named = inspect.signature(self.function).parameters
        try:
            return self.function(*xs, **{key: x for key, x in offered.items() if key in named})
        except Error:
            raise
        except Exception as error:  # It is the user's code, and may raise anything.
            raise Error(f"failed ({error})") from error


DEFINITIONS: dict[str, Definition] = {}
