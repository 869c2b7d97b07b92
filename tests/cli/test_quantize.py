import re

import numpy as np
import pytest
from PIL import Image

import jaxnn
from tests.oracle import assert_close, normal, run_ncnn

pytestmark = pytest.mark.usefixtures("_quick_compiles")


@pytest.fixture
def photos(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(16):
        (folder := tmp_path / "photos" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 128, (9, 9, 3)) + 127 * (index % 2)
        Image.fromarray(np.uint8(pixels)).save(folder / f"{index}.png")
    return folder.parent


def test_a_model_is_quantised_distilled_and_then_fine_tuned(jaxnn_command, model, photos, tmp_path):
    options = "--mean", "128", "--norm", "1/64"
    first = "--distill", "--steps", "20", "--save-table", "a.table", "--keep-float", "123"
    result = jaxnn_command("quantize", model, photos, "-o", "a.param", *options, *first)
    assert not result.failed
    assert "2 of 8 layers are int8" in result.out
    assert re.search(r"% +conv1\n", result.out)
    before, after = map(float, re.findall(r"output error.*: (\S+)%", result.out))
    assert after <= before

    assert not jaxnn_command("quantize", model, "-o", "b.param", "--table", "a.table").failed
    assert "input_scale" not in jaxnn.load("b.param").weights["123"]

    result = jaxnn_command("finetune", "a.param", photos, "-o", "c.param", *options)
    assert "accuracy after: 100.0%" in result.out
    start, net, x = jaxnn.load("a.param"), jaxnn.load("c.param"), normal(3, 8, 8)
    assert net.weights["conv1"]["input_scale"][0] != start.weights["conv1"]["input_scale"][0]
    assert_close(net(x), *run_ncnn(tmp_path / "c.param", {"data": x}, ["prob"]))
    assert "quantised already" in jaxnn_command("quantize", "a.param", photos, "-o", "d.param").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "a.param"], "give some images"),
        (["photos", "-o", "a.tflite"], "must end in .param"),
        (["photos", "-o", "model.param"], "would overwrite"),
        (["photos", "-o", "a.param", "--save-table", "model.bin"], "would overwrite"),
        (["missing", "-o", "a.param"], "No such file"),
    ],
)
def test_a_mistake_is_one_message(jaxnn_command, model, photos, arguments, message):
    result = jaxnn_command("quantize", model, *arguments)
    assert result.failed
    assert message in result.err
