"""The scripts in `examples/`, at a small size."""

import importlib
import re

import numpy as np
import pytest
from PIL import Image

import jaxnn
from tests import corpus
from tests.oracle import all_cases, needs_data, write_model


@pytest.fixture
def example(monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath / "examples")
    return importlib.import_module


def test_the_demo_model_is_trained(example, tmp_path):
    example("train_demo_model").main(tmp_path)
    data = np.load(tmp_path / "held_out.npz")
    guesses = jaxnn.load(tmp_path).compile(batched=True)(data["pixels"] / 16).argmax(1)
    assert np.mean(guesses == data["labels"]) > 0.95


def test_the_classifier_learns_new_classes(example, tmp_path):
    history = example("finetune_classifier").main(tmp_path / "parity.param")
    assert history.epochs[history.best_epoch]["val_accuracy"] > 0.95
    assert jaxnn.load(tmp_path)(np.zeros((1, 12, 12))).sum() == pytest.approx(1)


def test_the_upscaler_lowers_its_error(example, tmp_path):
    lines = (
        "Input x 0 1 x",
        "Convolution c 1 1 x a 0=12 1=3 5=1 6=324",
        "PixelShuffle p 1 1 a y 0=2",
    )
    jaxnn.save(jaxnn.load(model := write_model(tmp_path, *lines), seed=0), model)
    Image.linear_gradient("L").save(tmp_path / "photo.png")
    before, after = example("finetune_upscaler").main(model, tmp_path, tmp_path / "out.param")
    assert after < before / 2


@needs_data
@pytest.mark.skipif(not all_cases, reason="It is slow, and runs with JAXNN_ALL_CASES=1")
@pytest.mark.usefixtures("_quick_compiles")
def test_the_detector_learns_and_is_saved_for_ncnn(example, tmp_path, monkeypatch, capsys):
    data = example("detection_data").write_scenes(tmp_path, train=160, val=20)
    script, output = example("finetune_detector"), tmp_path / "shapes.param"
    monkeypatch.setattr(script, "SIZE", 96)
    mean_average_precision = script.main(corpus.path("yolo_fastest_1_1"), output, data, epochs=12)
    assert mean_average_precision > 0.5
    first, *_, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().err))
    assert last < first / 3
    assert jaxnn.load(output).graph.nodes[-1].op.num_class == 3


def test_mean_average_precision_counts_misses_and_duplicates(example):
    module = example("detection_data")
    scene = module.Scene(None, np.array([[0, 0.2, 0.2, 0.2, 0.2], [0, 0.7, 0.7, 0.2, 0.2]]))
    first, second = [0.1, 0.1, 0.3, 0.3], [0.6, 0.6, 0.8, 0.8]
    rows = np.array([[0, 0.9, *first], [0, 0.8, *first], [0, 0.7, *second]])
    assert module.mean_average_precision([rows], [scene]) == pytest.approx((1 + 2 / 3) / 2)
    assert module.mean_average_precision([rows[:1]], [scene]) == 0.5
