"""TFLite's operators. Importing a family's module registers them."""

from jaxnn.ops.tflite import (  # noqa: F401
    activation,
    arithmetic,
    bidirectional,
    control_flow,
    convolution,
    detection,
    indexing,
    linear,
    pooling,
    recurrent,
    reduction,
    resampling,
    scattering,
    shaping,
    simple_recurrent,
    spectral,
    stablehlo,
    variables,
)
from jaxnn.ops.tflite.declaration import OPERATORS, Operator

__all__ = ["OPERATORS", "Operator"]
