"""What training keeps of a model, and what it must not carry over."""

import re

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image, ImageDraw

import jaxnn
from jaxnn.cli.demo import FILES
from jaxnn.tasks import describe, evaluate, finetune
from jaxnn.tasks.finetuning import students_plan, teachers_plan, trainable
from jaxnn.tasks.finetuning.plan import Settings
from tests.oracle import run_ncnn, write_model
from tests.tasks.yolos import write_yolo, yolo

pytestmark = pytest.mark.usefixtures("_quick_compiles")
WORDS = "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"


@pytest.fixture
def digits(tmp_path):
    """Inputs and their digits, which are also in folders named by words."""
    with np.load(FILES / "held_out.npz") as file:
        xs, labels = file["pixels"][:300] / np.float32(16), file["labels"][:300]
    for index, (x, label) in enumerate(zip(xs, labels)):
        (folder := tmp_path / "digits" / WORDS[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(x[0] * 255)).save(folder / f"{index}.png")
    return xs, labels


def test_pruning_keeps_the_meaning_of_each_output(jaxnn_command, digits, tmp_path):
    options = "--norm", "1/255", "--flops", "0.7", "--epochs", "2", "-o", "a.param"
    result = jaxnn_command("prune", FILES / "digits.param", "digits", *options)
    small = jaxnn.load("a.param")
    guesses = [
        run_ncnn(tmp_path / "a.param", {small.inputs[0]: x}, small.outputs)[0].argmax()
        for x in digits[0][:100]
    ]
    assert np.mean(guesses == digits[1][:100]) > 0.95
    assert small.metadata["labels"] == WORDS
    assert min(map(float, re.search(r"accuracy +(.*)% +(.*)%", result.out).groups())) > 90


def test_a_taught_detector_keeps_its_order_and_its_labels(tmp_path):
    net, data = yolo("v8", "ncnn", ("Blue", "Red")), write_yolo(tmp_path, train=4, valid=2)
    lesson = teachers_plan(trainable(net, None, data, Settings()), data, Settings())
    plan = students_plan(net, lesson, None, data, Settings())
    assert (plan.net.metadata["labels"], plan.training.names) == (("Blue", "Red"), ["blue", "red"])
    assert plan.validation.numbers == (1, 0)
    assert jax.tree.all(jax.tree.map(np.array_equal, *map(nnx.state, (net, plan.net))))


@pytest.mark.usefixtures("digits")
@pytest.mark.parametrize("classes", [10, 3])
def test_only_adapters_and_a_new_head_train(classes, tmp_path):
    for word in WORDS[classes:]:
        (tmp_path / "digits" / word).rename(tmp_path / word)
    net = describe(jaxnn.load(FILES / "digits.param"), norm=1 / 255).with_lora("hidden", rank=8)
    tuned = finetune(net, tmp_path / "digits", epochs=6, batch_size=8, rate=0.02)
    changed = {
        (layer, name)
        for layer, own in tuned.weights.items()
        for name, x in own.items()
        if not np.array_equal(x[...], net.weights[layer][name][...])
    }
    head = {("logits", "weight"), ("logits", "bias")} if classes == 3 else set()
    assert changed == {("hidden", "weight_lora_a"), ("hidden", "weight_lora_b"), *head}
    assert evaluate(tuned, tmp_path / "digits")["accuracy"] > 1 / classes + 0.4


@pytest.fixture
def segmenter(tmp_path):
    lines = (
        "Convolution a 1 1 x a 0=8 1=3 4=1 5=1 6=216 9=1",
        "Convolution b 1 1 a y 0=3 1=1 5=1 6=24",
    )
    (folder := tmp_path / "model").mkdir()
    net = jaxnn.load(write_model(folder, "Input x 0 1 x 0=24 1=24 2=3", *lines), seed=0)
    return describe(net, mean=128, norm=1 / 64, task="semantic")


def write_stripes(folder, classes):
    """The top half of each photo is hatched in one direction, and the bottom half is plain."""
    for index in range(12):
        photo, mask = Image.new("RGB", (24, 24), "gray"), Image.new("L", (24, 24))
        hatched = Image.new("RGB", (24, 14))
        for x in range(index - 30, 30, 6):
            ends = (x, 0, x + 14, 14) if index % 2 else (x + 14, 0, x, 14)
            ImageDraw.Draw(hatched).line(ends, "white", 2)
        photo.paste(hatched)
        mask.paste(classes[index % 2], (0, 0, 24, 14))
        for name, picture in {"images": photo, "masks": mask}.items():
            (folder / name).mkdir(exist_ok=True)
            picture.save(folder / name / f"{index}.png")


def test_classes_that_mirror_each_other_are_learnt(segmenter, tmp_path):
    write_stripes(tmp_path, (1, 2))
    tuned = finetune(segmenter, tmp_path, epochs=20, batch_size=1, rate=0.05)
    assert evaluate(tuned, tmp_path)["miou"] > 0.75


def test_corrected_masks_start_a_new_run(segmenter, tmp_path):
    def tuned(classes, checkpoints):
        write_stripes(tmp_path, classes)
        net = finetune(segmenter, tmp_path, epochs=1, checkpoints=tmp_path / "model" / checkpoints)
        return net.weights["b"]["weight"][...]

    wrong, corrected = tuned((2, 1), "a"), tuned((1, 2), "a")
    np.testing.assert_array_equal(corrected, tuned((1, 2), "b"))
    assert (corrected != wrong).any()
