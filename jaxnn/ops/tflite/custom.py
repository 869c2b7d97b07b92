"""Operators that jaxnn has no declaration for. They are loaded and saved, and run if registered."""

import struct
from typing import Any

from flatbuffers import flexbuffers

from jaxnn.core import Weights
from jaxnn.ops.custom import DEFINITIONS, UNKNOWN, Definition
from jaxnn.ops.tflite.control_flow import Calling
from jaxnn.ops.tflite.declaration import OPERATORS, Operator, several

LEFT_OUT = {
    "its shapes depend on values": "UNIQUE WHERE",
    "it draws random numbers": "MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM "
    "STABLEHLO_RNG_BIT_GENERATOR",
    "it works on strings, or on hashes of bytes": "HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT "
    "HASHTABLE_SIZE LSH_PROJECTION SKIP_GRAM",
    "LiteRT has no kernel for it": "CALL CONCAT_EMBEDDINGS DELEGATE "
    + " ".join(
        f"STABLEHLO_{name}"
        for name in [
            *("ABS", "BROADCAST_IN_DIM", "CBRT", "CLAMP", "COMPARE", "CONCATENATE", "CONVERT"),
            *("CONVOLUTION", "COSINE", "CUSTOM_CALL", "DIVIDE", "DOT_GENERAL", "DYNAMIC_SLICE"),
            *("DYNAMIC_UPDATE_SLICE", "EXPONENTIAL", "FLOOR", "IOTA", "LOG", "LOGISTIC", "NEGATE"),
            *("OR", "POWER", "REDUCE", "REMAINDER", "RESHAPE", "RSQRT", "SELECT", "SLICE", "SORT"),
            *("SUBTRACT", "TANH", "TRANSPOSE", "WHILE"),
        ]
    ),
}
"""The builtin operators that do not run, by the reason."""
_REASONS = {name: reason for reason, names in LEFT_OUT.items() for name in names.split()}


class _Undeclared(Operator, abstract=True):
    type_name: str

    @classmethod
    def options(cls) -> list[str]:
        return []

    @property
    def kind(self) -> str:
        return self.type_name

    def check(self) -> None:
        pass


class Opaque(_Undeclared, Calling, abstract=True):
    reason: str

    @property
    def unsupported(self) -> str:
        return self.reason


class Registered(_Undeclared, abstract=True):
    definition: Definition
    data: bytes

    def compute(self, *xs: Any) -> Any:
        return self.definition(xs, params=_parsed(self.data))

    def __call__(self, weights: Weights, *inputs: Any) -> Any:
        ys = self.compute(*self.real_arguments(weights, inputs))
        pairs = zip(self.results, several(ys))
        return tuple(t.fake_quantize(y) if t.quantized else y for t, y in pairs)


def _parsed(data: bytes) -> Any:
    try:
        found = flexbuffers.Loads(data) if data else {}
    except (ValueError, LookupError, TypeError, RecursionError, struct.error):
        return data
    return found if isinstance(found, dict) else data


def instead(kind: str, fields: dict[str, Any], data: bytes) -> Operator | None:
    """The stand-in for an operator that no declaration can run, or None if one can."""
    tensors = (*fields["operands"], *fields["results"])
    strange = {t.dtype for t in tensors if t and not t.is_numeric} - {"resource"}
    if kind in OPERATORS and not strange:
        return None
    if kind in DEFINITIONS and not strange and "subgraphs" not in fields:
        return Registered(**fields, type_name=kind, definition=DEFINITIONS[kind], data=data)
    typed = strange and f"it works on tensors of the type {min(strange)}"
    return Opaque(**fields, type_name=kind, reason=_REASONS.get(kind) or typed or UNKNOWN)
