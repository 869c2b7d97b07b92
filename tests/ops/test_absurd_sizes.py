"""Sizes that only a call reveals are refused there, before tracing spends time or memory."""

import pytest

import jaxnn
from tests.litert import Model, T, const
from tests.oracle import normal, write_model

HUGE = 2_000_000_000


@pytest.mark.parametrize("line", ["Interp i 1 1 x y 0=1 1=1e9", f"Padding p 1 1 x y 0={HUGE} 4=2"])
def test_an_ncnn_layer_refuses_them(tmp_path, line):
    with pytest.raises(jaxnn.Error, match="but the limit is"):
        jaxnn.load(write_model(tmp_path, "Input x 0 1 x", line))(normal(1, 2, 2))


@pytest.mark.parametrize(
    ("kind", "operand", "options", "fields"),
    [
        ("RESIZE_BILINEAR", [HUGE, 1], "ResizeBilinear", {}),
        ("MIRROR_PAD", [[0, 0], [HUGE, 0], [0, 0], [0, 0]], "MirrorPad", {}),
        ("GATHER", [0], "Gather", {"batchDims": HUGE}),
    ],
)
def test_a_tflite_operator_refuses_them(tmp_path, kind, operand, options, fields):
    x = T(normal(1, 2, 2, 1))
    model = Model().add(kind, [x, const(operand)], [T(normal(1))], options, **fields)
    with pytest.raises(jaxnn.Error, match=r"but the limit is|batch axes"):
        jaxnn.load(model.write(tmp_path / "a.tflite"))(x.values)
