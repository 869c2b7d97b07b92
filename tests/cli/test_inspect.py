"""`jaxnn inspect`."""

import json

import pytest

from tests import corpus
from tests.oracle import needs_data, write_model

GRAY = "Input x 0 1 x", "Convolution c 1 1 x y 0=2 1=3 6=18"


def test_it_prints_the_summary(jaxnn_command, model, net):
    result = jaxnn_command("inspect", model)
    assert (result.failed, result.out) == (False, f"{net.summary()}\n")


def test_json_has_each_layer_and_its_weights(jaxnn_command, model):
    report = json.loads(jaxnn_command("inspect", model, "--size", "20x10", "--json").out)
    assert (report["inputs"], report["outputs"]) == ({"data": [3, 10, 20]}, {"prob": [5]})
    assert report["parameters"] == 189
    assert report["flops"] == sum(layer["flops"] for layer in report["layers"])
    assert report["layers"][1] == {
        "name": "conv1",
        "type": "Convolution",
        "inputs": ["data"],
        "outputs": ["conv1"],
        "input_shapes": [[3, 10, 20]],
        "output_shapes": [[4, 10, 20]],
        "weights": [
            {"name": "weight", "shape": [3, 3, 3, 4], "storage": "fp32", "trainable": True},
            {"name": "bias", "shape": [4], "storage": "fp32", "trainable": True},
        ],
        "parameters": 112,
        "storage": "fp32",
        "flops": 2 * 108 * 200,
        "problem": None,
    }


def test_a_size_finds_the_channels_of_a_bare_param(jaxnn_command, tmp_path):
    write_model(tmp_path, *GRAY).with_suffix(".bin").unlink()
    result = jaxnn_command("inspect", "model.param", "--size", 9)
    assert "y (2x7x7)" in result.out
    assert not result.err


def test_each_input_takes_a_shape(jaxnn_command, tmp_path):
    path = write_model(tmp_path, "Input i 0 2 a b", "MatMul m 2 1 a b y")
    assert "y (2x5)" in jaxnn_command("inspect", path, "--shape", "2,3", "--shape", "3x5").out
    assert "give --shape for each input" in jaxnn_command("inspect", path, "--size", 9).err


@needs_data
def test_a_size_is_channels_last_for_tflite(jaxnn_command):
    result = jaxnn_command("inspect", corpus.path("deeplabv3_dm05_uint8"), "--size", 513, "--json")
    assert list(json.loads(result.out)["inputs"].values()) == [[1, 513, 513, 3]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--size", "big"], "--size must be like"),
        (["--size", "photo"], "no photo here"),
        (["--shape", "3,a"], "--shape must be like"),
        (["--shape", "3,0,8"], "needs a shape of positive sizes"),
        (["--shape", "8,8,3"], "looks channels-last"),
        (["--shape", "3,8,8", "--size", "8"], "not both"),
    ],
)
def test_a_mistake_is_one_message(options, message, jaxnn_command, model):
    result = jaxnn_command("inspect", model, *options)
    assert result.failed
    assert message in result.err
    assert len(result.err.splitlines()) == 1
