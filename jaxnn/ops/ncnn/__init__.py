"""ncnn's layer types. Importing a family's module registers its types."""

from jaxnn.ops.ncnn import (  # noqa: F401
    activation,
    arithmetic,
    attention,
    basic,
    convolution,
    deconvolution,
    detection,
    linear,
    normalization,
    pooling,
    quantization,
    recurrent,
    reduction,
    regions,
    resampling,
    reshaping,
    slicing,
    spectral,
)
from jaxnn.ops.ncnn.custom import create_layer
from jaxnn.ops.ncnn.declaration import LAYER_TYPES, Layer

__all__ = ["LAYER_TYPES", "Layer", "create_layer"]
