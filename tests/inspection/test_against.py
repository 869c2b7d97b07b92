"""A net against another model or recorded activations, and in half precision."""

import numpy as np
import pytest

import jaxnn
from jaxnn.inspection.verification.differences import comparable, relative_error
from tests.litert import Model, T
from tests.oracle import normal, run_ncnn, write_model

pytestmark = pytest.mark.usefixtures("_quick_compiles")

X = normal(3, 8, 8)


@pytest.fixture
def recorded(model):
    """As TensorFlow would give them: with a batch axis, and the channels last."""
    names = ["conv1", "dw", "logits"]
    blobs = dict(zip(names, run_ncnn(model, {"data": X}, names)), data=X)
    return {name: np.moveaxis(x, 0, -1)[None] for name, x in blobs.items()}


def test_another_model_shows_the_changed_layer(net, model):
    assert jaxnn.verify(net, against=model)
    net.weights["norm"]["bias"][...] += 0.01
    assert [blob.layer for blob in jaxnn.verify(net, against=model).differences] == ["norm"]


def test_a_conversion_agrees_with_its_source_either_way(tmp_path):
    x, y = T(normal(1, 4, 5, 3)), T(normal(1, 4, 5, 3))
    source = Model().add("TANH", [x], [y]).write(tmp_path / "m.tflite")
    jaxnn.save(jaxnn.load(source), converted := tmp_path / "m.param")
    assert jaxnn.verify(source, against=converted)
    assert jaxnn.verify(converted, against=source)
    other = write_model(tmp_path, "Input in 0 1 a", "Sigmoid s 1 1 a b")
    report = jaxnn.verify(source, against=other)
    assert report.first_difference.blob == "t1"
    assert "by position: 't1' with 'b'" in str(report)


def test_activations_may_be_batched_channels_last_and_partial(net, recorded, tmp_path):
    recorded["fire/dw"] = recorded.pop("dw")
    np.savez(path := tmp_path / "original.npz", **recorded, stray=np.ones(2))
    report = jaxnn.verify(net, against=path)
    assert report
    assert [blob.blob for blob in report.blobs] == ["conv1", "dw", "logits"]
    assert "prob" in report.not_compared
    assert "'stray'" in str(report)
    assert "The channels of 'conv1', 'dw'" in str(report)


def test_a_fault_shows_at_the_next_recorded_blob(net, recorded):
    net.weights["norm"]["bias"][...] += 0.1
    assert jaxnn.verify(net, against=recorded).first_difference.blob == "dw"


def test_a_recording_of_another_shape_or_input_is_pointed_out(net, recorded):
    report = jaxnn.verify(net, X, against={"conv1": recorded["conv1"][:, 1:]})
    assert report.first_difference.problem == "its shape is (4, 8, 8), against (1, 7, 8, 4)"
    assert "The input 'data' is 1.0e+00 from" in str(jaxnn.verify(net, 2 * X, against=recorded))


def test_nan_on_one_side_differs(net, recorded):
    recorded["logits"][0, 3] = np.nan
    assert "against nan at (3,)" in jaxnn.verify(net, against=recorded).first_difference.problem


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([X], {"against": {"other": X}}, "no computed blob in common"),
        ([], {"against": {"data": X}}, "no computed blob in common"),
        ([], {"against": {"prob": np.ones(5)}}, "needs the input that the activations came from"),
        ([X], {"against": {"prob": "text"}}, "must hold real numbers"),
        ([X], {"against": "missing.npz"}, "missing.npz: No such file"),
        ([X], {"against": 3}, "must be a path or a jaxnn.Net"),
        ([X], {"tolerance": np.nan}, "must be 0 or more"),
        ([{"data": X, "prob": X}], {}, "go in `against="),
        ([X, X], {}, "takes 1 input"),
        ([X[:2]], {}, "layer 'conv1'"),
        ([jaxnn.Batch(X[None])], {}, "one sample"),
    ],
)
def test_what_cannot_be_compared_is_an_error(net, inputs, options, message):
    with pytest.raises(jaxnn.Error, match=message):
        jaxnn.verify(net, *inputs, **options)


def test_detections_may_swap_only_where_their_scores_tie(tmp_path):
    path = write_model(tmp_path, "Input in 0 3 a b c", "DetectionOutput d 3 1 a b c y 0=2")
    graph = jaxnn.load(path).graph
    rows = np.float32([[80, 0.9, 0, 0, 1, 1], [1, 0.5, 0, 0, 0.5, 1], [2, 0.5, 0.2, 0, 1, 1]])
    ours = {"y": np.concatenate([rows, np.float32([[-1, 0, 0, 0, 0, 0]])])}

    def error(theirs):
        return relative_error(*comparable(graph, graph.nodes[-1], "y", ours, {"y": theirs}))

    assert error(rows[[0, 2, 1]]) == 0
    assert error(rows[[1, 0, 2]]) > 0.1
    assert error(rows[:2]) == error(np.zeros(0)) == np.inf
    assert error(rows + np.float32([0, 0, 0.001, 0, 0, 0])) > 1e-4


def test_half_precision_names_the_first_blob_past_65504(tmp_path):
    lines = [f"BinaryOp times{n} 1 1 b{n} b{n + 1} 0=2 1=1 2=50.0" for n in range(4)]
    path = write_model(tmp_path, "Input in 0 1 b0", *lines, "Sigmoid s 1 1 b4 y")
    assert jaxnn.verify(path, np.float32([0.001, 0.01]), against=path, fp16=True)
    report = jaxnn.verify(path, np.float32([0.1, -1]), against=path, fp16=True)
    assert not report
    assert [each.peak for each in report.overflows] == [50**3, 50**4]
    assert "the first to pass 65,504 is blob 'b3' of layer 'times2'" in str(report)


def test_half_precision_names_weights_that_overflow_or_vanish(net):
    net.weights["conv1"]["bias"][...] *= 1e-6
    net.weights["norm"]["var"][...] = np.full(4, 1e5, np.float32)
    report = jaxnn.verify(net, X, against=net, fp16=True)
    assert [each.subject for each in report.overflows] == ["the var of layer 'norm' (BatchNorm)"]
    losses = {each.subject: each.loss for each in report.fp16}
    assert losses["the bias of layer 'conv1' (Convolution)"] > 0.01
    assert 0 < losses["the output of layer 'conv1' (Convolution)"] < 2e-3


def test_names_stay_text(tmp_path):
    name = "<script>\x1b[2J[bold]"
    path = write_model(tmp_path, "Input in 0 1 x 0=2", f"Sigmoid {name} 1 1 x {name}")
    report = jaxnn.verify(path, np.ones(2), against={name: np.ones(2), "<i>\x07": 0}, fp16=True)
    assert r"<script>\x1b[2J[bold]" in report.text(every_blob=True)
    assert r"&lt;script&gt;\x1b[2J[bold]" in report._repr_html_()
    assert not any(part in report._repr_html_() for part in ("<script", "<i>", "\x1b", "\x07"))
    assert not any(part in str(report) for part in "\x1b\x07")
