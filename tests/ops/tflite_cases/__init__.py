"""Single-operator TFLite models over their options and types, drawn at random."""

from tests.ops.tflite_cases import usual  # noqa: I001 (Tests pick cases by their place.)
from tests.ops.tflite_cases import rare
from tests.ops.tflite_cases.drawing import CASES, Draw, draw

__all__ = ["CASES", "Draw", "draw", "rare", "usual"]
