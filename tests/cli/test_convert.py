"""`jaxnn convert`: to TFLite, with baked preprocessing, and with headers."""

import os
import re
from dataclasses import replace

import numpy as np
import pytest

import jaxnn
from jaxnn.net import unpack
from jaxnn.passes.cut import before_selection
from jaxnn.tasks.evaluation import predictor_for
from tests import corpus
from tests.litert import run_litert
from tests.oracle import assert_close, needs_data, normal, run_ncnn, write_model

pytestmark = pytest.mark.usefixtures("_quick_compiles")


def in_litert(path, xs):
    """From and to ncnn's order of axes."""
    ys = run_litert(
        path.read_bytes(), [(np.moveaxis(x, 0, -1) if x.ndim > 2 else x)[None] for x in xs]
    )
    return [np.moveaxis(y[0], -1, 0) if y.ndim > 3 else y[0] for y in ys]


def test_an_ncnn_model_becomes_tflite_with_its_names_and_a_size(jaxnn_command, tmp_path):
    lines = (
        "Input photo 0 1 photo",
        "Convolution c 1 1 photo c 0=2 1=3 4=1 6=54 9=1",
        "Interp up 1 1 c big 0=3 1=2.0 2=2.0",
    )
    jaxnn.save(jaxnn.load(path := write_model(tmp_path, *lines), seed=0), path)
    assert "--size" in jaxnn_command("convert", path, "a.tflite").err
    result = jaxnn_command("convert", path, "a.tflite", "--size", "6x4")
    assert result.out.splitlines()[1:] == ["input photo (1, 4, 6, 3)", "output big"]
    x = normal(3, 4, 6)
    assert_close(*in_litert(tmp_path / "a.tflite", [x]), *run_ncnn(path, {"photo": x}, ["big"]))


@pytest.mark.parametrize("name", ["baked.param", "baked.tflite"])
def test_a_baked_model_takes_raw_pixels(jaxnn_command, model, name, tmp_path):
    options = "--mean", "100,120,140", "--norm", "1/60", "--bgr", "--end", "logits"
    assert not jaxnn_command("convert", model, name, "--bake", *options).failed
    pixels = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    expected = run_ncnn(
        model,
        {"data": jaxnn.image.normalize(pixels, (100, 120, 140), 1 / 60, order="bgr")},
        ["logits"],
    )
    raw = np.float32(pixels.transpose(2, 0, 1))
    actual = (
        in_litert(tmp_path / name, [raw])
        if name.endswith("tflite")
        else run_ncnn(tmp_path / name, {"data": raw}, ["logits"])
    )
    assert_close(*actual, *expected)


def test_the_headers_hold_the_model_and_its_numbers(jaxnn_command, model, tmp_path):
    assert not jaxnn_command("convert", model, "my-net.param", "--headers").failed
    ids, arrays = ((tmp_path / f"my-net.{kind}.h").read_text() for kind in ("id", "mem"))
    for name, suffix in ("my_net_param_bin", "param.bin"), ("my_net_bin", "bin"):
        digits = re.search(rf"char {name}\[\] = {{(.*?)}};", arrays, re.DOTALL)[1]
        (tmp_path / f"held.{suffix}").write_bytes(
            bytes(int(n, 16) for n in re.findall(r"\w+", digits))
        )
    numbers = dict(re.findall(r"const int (\w+) = (\d+);", ids))
    assert "namespace my_net_param_id {" in ids
    assert numbers["LAYER_fire_dw"] == "5"
    x = normal(3, 8, 8)
    actual = run_ncnn(
        tmp_path / "held.param.bin", {numbers["BLOB_data"]: x}, [numbers["BLOB_logits"]]
    )
    assert_close(*actual, *run_ncnn(model, {"data": x}, ["logits"]))
    assert "ncnn and TFLite only" in jaxnn_command("convert", model, "a.onnx", "--headers").err
    assert not (tmp_path / "a.onnx").exists()


@needs_data
@pytest.mark.parametrize(
    "name",
    corpus.names("ncnn")
    if os.environ.get("JAXNN_ALL_CASES")
    else ["yolo_fastest_v2", "mtcnn_onet"],
)
def test_a_real_model_agrees_with_ncnn_in_litert(name, tmp_path):
    net, feeds = corpus.load(name).dequantized(), corpus.feeds(name)
    graph, weights = unpack(net.cut(before_selection(net.graph), feeds))
    graph = replace(graph, input_shapes=tuple(x.shape for x in feeds.values()))
    jaxnn.save(part := jaxnn.Net(graph, weights), tmp_path / "model.tflite")
    try:
        jaxnn.save(part, tmp_path / "model.param", storage="fp32")
        expected = run_ncnn(tmp_path / "model.param", feeds, graph.outputs)
    except AssertionError:  # ncnn lacks YoloV5Focus.
        assert "YoloV5Focus" in {node.op.kind for node in graph.nodes}
        expected = part(feeds).values()
    for ours, theirs in zip(
        in_litert(tmp_path / "model.tflite", feeds.values()), expected, strict=True
    ):
        assert_close(ours, theirs, 1e-3)


@needs_data
def test_baking_a_yolov8_keeps_the_scaling_that_was_only_implied(jaxnn_command):
    graph, weights = unpack(stated := corpus.load("yolov8n_192_int8").dequantized())
    jaxnn.save(jaxnn.Net(replace(graph, metadata=()), weights), "a.tflite")
    assert not jaxnn_command("convert", "a.tflite", "b.tflite", "--bake").failed
    photo = jaxnn.image.load(corpus.FOLDER / "images/astronaut.jpg")
    nets = stated, jaxnn.load("b.tflite")
    expected, actual = (predictor_for(net, None, runtime=True)(photo) for net in nets)
    assert expected.scores[0] > 0.5
    assert_close(actual.boxes[0], expected.boxes[0], 1e-3)
