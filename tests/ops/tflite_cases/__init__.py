"""Single-operator TFLite models over their options and types, drawn at random."""

from tests.ops.tflite_cases import usual  # noqa: I001 (Tests pick cases by their place.)
from tests.ops.tflite_cases import rare
from tests.ops.tflite_cases.drawing import CASES, Draw, draw

BEYOND_NCNN = {
    # They give integers or truth values.
    *("ARG_MAX", "ARG_MIN", "BUCKETIZE", "CAST", "RANGE", "RANK", "SHAPE", "TOPK_V2"),
    *("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"),
    # Their inputs decide places or branches.
    *("GATHER", "GATHER_ND", "STABLEHLO_GATHER", "HASHTABLE_LOOKUP", "REVERSE_SEQUENCE"),
    *("SCATTER_ND", "STABLEHLO_SCATTER", "DYNAMIC_UPDATE_SLICE", "EMBEDDING_LOOKUP_SPARSE"),
    *("SEGMENT_SUM", "UNSORTED_SEGMENT_MAX", "UNSORTED_SEGMENT_MIN", "UNSORTED_SEGMENT_SUM"),
    *("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", "TFLite_Detection_PostProcess"),
    *("IF", "STABLEHLO_CASE", "WHILE"),
    # They keep a state, or have complex numbers.
    *("ASSIGN_VARIABLE", "CALL_ONCE", "READ_VARIABLE", "VAR_HANDLE", "LSTM", "RNN", "SVDF"),
    *("COMPLEX_ABS", "IMAG", "REAL"),
}
"""The operators of which some float cases do not convert. Every case of the others must."""

__all__ = ["BEYOND_NCNN", "CASES", "Draw", "draw", "rare", "usual"]
