"""Layers as pure functions of arrays, usable without any model file.

Each takes one sample with its channels last; `jax.vmap` adds the batch. Kernels are
`(*spatial, in, out)`, as in Flax, and one number stands for all spatial axes.
A function that computes takes integers as float32; one that only
moves elements keeps their type.
"""

from jaxnn.layers.activation import hard_sigmoid, hard_swish, relu, shrink
from jaxnn.layers.attention import attention, rotary_embedding
from jaxnn.layers.convolution import convolution, deconvolution
from jaxnn.layers.linear import dense, embed, scale
from jaxnn.layers.normalization import (
    batch_norm,
    group_norm,
    layer_norm,
    local_response_norm,
    rms_norm,
)
from jaxnn.layers.padding import pad, same_padding
from jaxnn.layers.pooling import adaptive_pool, average_pool, max_pool, quantized_average_pool
from jaxnn.layers.recurrent import gru, lstm, rnn
from jaxnn.layers.resize import resize
from jaxnn.layers.sampling import deformable_convolution, grid_sample
from jaxnn.layers.shuffle import depth_to_space, shuffle_channels, space_to_depth
from jaxnn.layers.spectral import inverse_stft, stft
from jaxnn.layers.windows import fold, unfold

__all__ = [
    "adaptive_pool",
    "attention",
    "average_pool",
    "batch_norm",
    "convolution",
    "deconvolution",
    "deformable_convolution",
    "dense",
    "depth_to_space",
    "embed",
    "fold",
    "grid_sample",
    "group_norm",
    "gru",
    "hard_sigmoid",
    "hard_swish",
    "inverse_stft",
    "layer_norm",
    "local_response_norm",
    "lstm",
    "max_pool",
    "pad",
    "quantized_average_pool",
    "relu",
    "resize",
    "rms_norm",
    "rnn",
    "rotary_embedding",
    "same_padding",
    "scale",
    "shrink",
    "shuffle_channels",
    "space_to_depth",
    "stft",
    "unfold",
]
