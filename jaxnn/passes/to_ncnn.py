"""The released import path of the table of converters."""

from jaxnn.convert.to_ncnn import CONVERTERS

__all__ = ["CONVERTERS"]
