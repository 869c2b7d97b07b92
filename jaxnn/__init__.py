"""Shipped models as differentiable JAX: run them, fine-tune them and write them back."""

from jaxnn import layers
from jaxnn.errors import Error
from jaxnn.files import load, save
from jaxnn.net import Net
from jaxnn.op import Batch
from jaxnn.ops.ncnn.custom import register_layer

__all__ = ["Batch", "Error", "Net", "layers", "load", "register_layer", "save"]
