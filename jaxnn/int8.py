"""What goes with `jaxnn.quantize`: finding the accuracy that int8 costs, and winning it back."""

from jaxnn.quantization.quantize import save_table
from jaxnn.quantization.sensitivity import LayerLoss, layer_losses
from jaxnn.training.distillation import distill
from jaxnn.variables.kinds import ActivationScale

__all__ = ["ActivationScale", "LayerLoss", "distill", "layer_losses", "save_table"]
