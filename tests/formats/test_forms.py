"""Each format's table of forms."""

from dataclasses import replace

import numpy as np
import pytest

import jaxnn
from jaxnn.core import Tensor, forms
from jaxnn.formats.ncnn import NCNN
from jaxnn.formats.tflite import TFLITE
from jaxnn.ops.ncnn import LAYER_TYPES
from jaxnn.ops.tflite import OPERATORS
from tests import corpus
from tests.oracle import needs_data, normal

STRIDES = {"stride_w": 1, "stride_h": 1}
CONVOLUTIONS = [
    (
        NCNN,
        LAYER_TYPES["Convolution"].of(num_output=8, kernel_w=3, weight_data_size=288, bias_term=1),
    ),
    (
        TFLITE,
        OPERATORS["CONV_2D"].of(Tensor((1, 5, 5, 4)), normal(8, 3, 3, 4), normal(8), **STRIDES),
    ),
]


@pytest.mark.parametrize(("dialect", "op"), CONVOLUTIONS)
def test_a_convolution_is_made_from_a_changed_form(dialect, op):
    form = dialect.form(op)
    assert form == forms.Linear((3, 3, 4, 8), form.axis, has_bias=True)
    wanted = replace(form, kernel=(3, 3, 4, 6), activation=forms.Activation("clip", (0, 6)))
    made = dialect.with_form(op, wanted)
    assert dialect.form(made) == wanted
    assert [spec.shape for spec in made.weights()] == [(3, 3, 4, 6), (6,)]


def test_an_activation_that_a_format_cannot_fuse_is_refused():
    dialect, op = CONVOLUTIONS[1]
    with pytest.raises(jaxnn.Error, match="cannot have that activation"):
        dialect.with_form(op, replace(dialect.form(op), activation=forms.Activation("mish")))


def test_an_operator_whose_order_is_computed_has_no_form():
    transpose, x = OPERATORS["TRANSPOSE"], Tensor((2, 3))
    assert TFLITE.form(transpose.of(x, np.int32([1, 0]))) == forms.Transpose((1, 0), moves=True)
    assert TFLITE.form(transpose.of(x, Tensor((2,), "int32"))) == forms.Form(moves=True)


@needs_data
@pytest.mark.parametrize("name", ["wechat_qr_detect", "yolov8n_192_int8", "ssd_mobilenet_v1_uint8"])
def test_an_unchanged_form_gives_an_op_that_does_the_same(name):
    graph = corpus.load(name).graph
    for node in graph.nodes:
        made = graph.dialect.with_form(node.op, graph.form(node))
        assert graph.dialect.form(made) == graph.form(node)
        assert list(made.weights()) == list(node.op.weights())
