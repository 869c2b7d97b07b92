"""Shipped models as differentiable JAX: run them, fine-tune them and write them back."""

from jaxnn import heads, image, layers
from jaxnn.blob import Blob, BlobShape
from jaxnn.errors import Error
from jaxnn.files import load, save
from jaxnn.layers.multiclass import Detections, multiclass_nms
from jaxnn.layers.nms import nms, soft_nms
from jaxnn.net import Net
from jaxnn.op import Batch
from jaxnn.ops.ncnn.custom import register_layer

__all__ = [
    "Batch",
    "Blob",
    "BlobShape",
    "Detections",
    "Error",
    "Net",
    "heads",
    "image",
    "layers",
    "load",
    "multiclass_nms",
    "nms",
    "register_layer",
    "save",
    "soft_nms",
]
