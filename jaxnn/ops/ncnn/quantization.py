"""The types of int8 models, which are refused with their reason."""

from jaxnn.errors import Error
from jaxnn.ops.ncnn.declaration import Layer


class _Int8(Layer):
    def check(self) -> None:
        raise Error("is int8 arithmetic, which jaxnn does not have: use the float model")


class Quantize(_Int8, index=57):
    """Float to int8. Refused."""


class Dequantize(_Int8, index=58):
    """Int32 to float. Refused."""


class Requantize(_Int8, index=63):
    """Int32 to int8. Refused."""
