"""After any chain of steps, a described model gives its runtime's user the same answers."""

import os
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import softmax
from PIL import Image

import jaxnn
from jaxnn import tasks
from jaxnn.tasks.evaluation import predictor_for
from tests.oracle import write_model

pytestmark = pytest.mark.usefixtures("_quick_compiles")
COLORS = {"red": (200, 60, 60), "green": (60, 200, 60), "blue": (60, 60, 200), "dark": (50, 50, 50)}
NOISE = np.random.default_rng(0).integers(-25, 26, (len(COLORS), 8, 8, 3))
PHOTOS = np.uint8(np.array(list(COLORS.values()))[:, None, None] + NOISE)
DESCRIPTIONS = [
    {"norm": 1 / 255},
    {"mean": 127.5, "norm": 1 / 127.5},
    {"mean": (104, 117, 123), "norm": (1 / 57, 1 / 50, 1 / 64), "order": "bgr"},
]
LAYERS = [
    "Input x 0 1 x 0=8 1=8 2=3",
    "Convolution first 1 1 x a 0=32 1=3 5=1 6=864",
    "Scale scale 1 1 a b 0=32 1=1",
    "ReLU relu 1 1 b c",
    "Pooling pool 1 1 c features 0=1 4=1",
    "InnerProduct dense 1 1 features logits 0=4 1=1 2=128",
    "Softmax prob 1 1 logits prob",
]
LENGTH = 6


def inputs(net):
    return [tasks.Predictor(net).preprocessing.normalize(photo) for photo in PHOTOS]


def color_classifier(folder, description):
    """Its head is fitted to the photos, and uses so few channels that pruning costs nothing."""
    net = jaxnn.load(write_model(folder, *LAYERS), seed=0)
    net = tasks.describe(net, labels=list(COLORS), **description)
    features = np.stack([net.extract({"x": x}, "features")["features"] for x in inputs(net)])
    used = np.argsort(-features.std(0))[:16]
    kernel = np.zeros((32, 4), np.float32)
    kernel[used] = np.linalg.pinv(features[:, used]) @ (2 * np.eye(4) - 0.5)
    net.weights["dense"]["weight"][...] = jnp.asarray(kernel)
    net.weights["dense"]["bias"][...] *= 0
    return net


class Chain:
    """Each method is a step. A file has a folder of its own, so that it inherits nothing."""

    def __init__(self, net, rng, command):
        self.net, self._rng, self._command, self._files, self._is_pruned = (
            net,
            rng,
            command,
            0,
            False,
        )

    def _path(self, format=None):
        self._files += 1
        (folder := Path(str(self._files))).mkdir()
        is_ncnn = (format or self.net.graph.dialect.name) == "ncnn"
        return folder / ("a.param" if is_ncnn else "a.tflite")

    def _saved(self):
        jaxnn.save(self.net, path := self._path())
        return path

    def _run(self, *arguments, output):
        result = self._command(*arguments, output)
        assert not result.failed, result.err
        self.net = jaxnn.load(output)

    def _in_floats(self):
        self.net = self.net.dequantized() if self.net.graph.is_quantized else self.net

    def save_and_load(self):
        self.net = jaxnn.load(self._saved())

    def convert(self):
        other = "tflite" if self.net.graph.dialect.name == "ncnn" else "ncnn"
        storage = self._rng.choice(["fp32", "fp16"])
        self._run("convert", "--storage", storage, self._saved(), output=self._path(other))

    def bake(self):
        format = self._rng.choice(["ncnn", "tflite"])
        self._run("convert", "--bake", self._saved(), output=self._path(format))

    def optimize(self):
        self.net = jaxnn.optimize(self.net)

    def quantize(self):
        self._in_floats()
        options = ["--method=minmax"]
        if self.net.graph.dialect.name == "tflite":
            kinds = "io-type=uint8", "io-type=int8", "io-type=float32", "scheme=dynamic"
            options.append(f"--{self._rng.choice(kinds)}")
        photos = sorted(Path().glob("*.png"))
        self._run("quantize", self._saved(), *photos, *options, "-o", output=self._path())

    def dequantized(self):
        self.net = self.net.dequantized()

    def prune(self):
        share, self._is_pruned = 1 if self._is_pruned else 0.8, True
        self.net = jaxnn.prune(self.net.dequantized(), inputs(self.net), flops=share)

    def with_lora(self):
        self.net = self.net.merged().with_lora(rank=2)

    def with_dtype(self):
        self._in_floats()
        self.net = self.net.with_dtype(jnp.bfloat16)

    def cut(self):
        self.net = self.net.cut(self.net.outputs).without_softmax()


STEPS = [name for name in vars(Chain) if not name.startswith("_")]


def probabilities(predictor):
    ys = np.stack([predictor(photo).outputs[0].ravel() for photo in PHOTOS])
    return ys if ys.min() >= 0 else softmax(ys)


@pytest.mark.parametrize("seed", range(200 if os.environ.get("JAXNN_ALL_CASES") else 6))
def test_the_same_photo_gives_the_same_answer_after_any_chain(seed, jaxnn_command, tmp_path):
    rng = np.random.default_rng(seed)
    net = color_classifier(tmp_path, DESCRIPTIONS[seed % len(DESCRIPTIONS)])
    expected = probabilities(tasks.Predictor(net))
    assert expected.argmax(1).tolist() == [0, 1, 2, 3]
    for name, photo in zip(COLORS, PHOTOS):
        Image.fromarray(photo).save(f"{name}.png")
    chain, steps = Chain(net, rng, jaxnn_command), rng.choice(STEPS, LENGTH).tolist()
    for step in ["convert"] * (seed % 2) + steps:
        getattr(chain, step)()
    in_memory = tasks.Predictor(chain.net)
    chain.save_and_load()
    for predictor in in_memory, predictor_for(chain.net, None, runtime=True):
        assert predictor.net.metadata["labels"] == tuple(COLORS), steps
        np.testing.assert_allclose(
            probabilities(predictor), expected, atol=0.03, err_msg=str(steps)
        )
