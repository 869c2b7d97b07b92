from . import errors, heads, image, int8, layers, tasks
from .blob import Blob, BlobShape
from .convert.from_jax import from_jax
from .core import Batch
from .errors import Error
from .files import load, save, summarize
from .inspection.verification.report import Verification
from .inspection.verification.verify import verify
from .layers.multiclass import Detections, multiclass_nms
from .layers.nms import nms, soft_nms, weighted_nms
from .net import Net
from .ops.ncnn.custom import register_layer
from .pruning.optimize import optimize
from .pruning.prune import prune
from .quantization.quantize import quantize
from .shrinking.result import Shrinking
from .shrinking.shrink import shrink
from .training.distillation import distill
from .training.fit import fit
from .training.history import History
from .training.optimizer import relative_adam

__all__ = [
    "Batch",
    "Blob",
    "BlobShape",
    "Detections",
    "Error",
    "History",
    "Net",
    "Shrinking",
    "Verification",
    "distill",
    "errors",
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
    "shrink",
    "soft_nms",
    "summarize",
    "tasks",
    "verify",
    "weighted_nms",
]
