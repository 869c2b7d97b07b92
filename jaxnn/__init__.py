"""Shipped models as differentiable JAX: run them, fine-tune them and write them back."""

from jaxnn import heads, image, int8, layers, tasks
from jaxnn.blob import Blob, BlobShape
from jaxnn.convert.from_jax import from_jax
from jaxnn.core import Batch
from jaxnn.errors import Error
from jaxnn.files import load, save, summarize
from jaxnn.formats import register_layer
from jaxnn.inspection.verification.report import Verification
from jaxnn.inspection.verification.verify import verify
from jaxnn.layers.multiclass import Detections, multiclass_nms
from jaxnn.layers.nms import nms, soft_nms, weighted_nms
from jaxnn.net import Net
from jaxnn.pruning.optimize import optimize
from jaxnn.pruning.prune import prune
from jaxnn.quantization.quantize import quantize
from jaxnn.training.distillation import distill
from jaxnn.training.fit import fit
from jaxnn.training.history import History
from jaxnn.training.optimizer import relative_adam

__all__ = [
    "Batch",
    "Blob",
    "BlobShape",
    "Detections",
    "Error",
    "History",
    "Net",
    "Verification",
    "distill",
    "fit",
    "from_jax",
    "heads",
    "image",
    "int8",
    "layers",
    "load",
    "multiclass_nms",
    "nms",
    "optimize",
    "prune",
    "quantize",
    "register_layer",
    "relative_adam",
    "save",
    "soft_nms",
    "summarize",
    "tasks",
    "verify",
    "weighted_nms",
]
