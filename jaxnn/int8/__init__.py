"""What goes with `jaxnn.quantize`: finding the accuracy that int8 costs, and winning it back."""

from jaxnn.int8.conversion import save_table
from jaxnn.int8.distillation import distill
from jaxnn.int8.sensitivity import LayerLoss, layer_losses
from jaxnn.net import ActivationScale

__all__ = ["ActivationScale", "LayerLoss", "distill", "layer_losses", "save_table"]
