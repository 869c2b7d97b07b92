"""The released import path of what a layer type declares its weights with."""

from jaxnn.core import Weights, WeightSpec

__all__ = ["WeightSpec", "Weights"]
