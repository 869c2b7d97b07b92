"""The size and the error of int4, beside int8 and beside rounding to the nearest.

Usage: python bench/int4.py [MODEL...]

A model gets random crops of the corpus's photos, or uniform noise if it takes no photo. The error
is the root mean square at the logits as a fraction of their deviation, in the model's own runtime,
on other samples. "nearest" has the same layers in four bits, with the same scales. Each int4 file
must pass `jaxnn.verify`.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from harness import corpus, runtime_function, tabulate

import jaxnn
from jaxnn.net import derive
from jaxnn.passes.logits import up_to_logits
from jaxnn.quantization import int4

SAMPLES, TESTS = 128, 64
MODELS = {
    **{
        f"tflite/{entry['name']}.tflite": entry["inputs"][0]
        for entry in json.loads((corpus() / "manifest.json").read_bytes())
    },
    **{
        f"onnx/{entry['name']}.onnx": entry["inputs"][0]
        for entry in json.loads((corpus() / "onnx/manifest.json").read_bytes())
    },
}
USUAL = (
    "tflite/resnet8_cifar_f32.tflite",
    "tflite/toycar_autoencoder_f32.tflite",
    "tflite/blazeface_short_f16.tflite",
    "tflite/face_landmark.tflite",
    "onnx/mnist_cntk.onnx",
    "onnx/ppocr_cls.onnx",
    "onnx/ultraface_rfb_320.onnx",
)
PHOTOS = [jaxnn.image.load(path) for path in jaxnn.image.files_in(corpus() / "images")]


def sample(name: str, rng: np.random.Generator) -> np.ndarray:
    shape, (low, high) = MODELS[name]["shape"], MODELS[name]["range"]
    if len(shape) != 4:
        return rng.uniform(low, high, shape).astype(np.float32)
    photo, is_onnx = PHOTOS[rng.integers(len(PHOTOS))], name.endswith("onnx")
    size = (np.array(photo.shape[:2]) * rng.uniform(0.4, 1)).astype(int)
    top, left = rng.integers(photo.shape[:2] - size + 1)
    crop = photo[top : top + size[0], left : left + size[1]]
    x = np.asarray(jaxnn.image.resize(crop, shape[2:] if is_onnx else shape[1:3]), np.float32)
    x = x.transpose(2, 0, 1)[: shape[1]] if is_onnx else x
    return low + x[None] / 255 * (high - low)


def measure(name: str) -> dict[str, float]:
    net, rng = jaxnn.load(corpus() / name), np.random.default_rng(0)
    net = derive(net, up_to_logits(net.graph))
    samples, tests = ([sample(name, rng) for _ in range(n)] for n in (SAMPLES, TESTS))
    kept: list[Any] = []

    def result(self: int4.Rounder, real: Any = int4.Rounder.result) -> Any:
        """The second time, it gives the float weights with the scales of the first."""
        kept.append((self._weights, kept[0][1]) if kept else real(self))
        return kept[-1]

    with mock.patch.object(int4.Rounder, "result", result):
        ours, nearest = (jaxnn.quantize(net, samples, scheme="int4") for _ in range(2))
    int8 = jaxnn.quantize(net, samples, scheme="weights" if name.endswith("onnx") else "int8")
    row, outputs = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, Path(name).name)
        for label, model in {"float": net, "int8": int8, "nearest": nearest, "int4": ours}.items():
            jaxnn.save(model, path)
            row[f"{label} kB"], run = path.stat().st_size / 1000, runtime_function(path)
            outputs[label] = [np.stack(ys) for ys in zip(*map(run, tests))]
        if not (report := jaxnn.verify(path, samples[0])).passed:
            raise SystemExit(report)
    for label in ("int8", "nearest", "int4"):
        pairs = zip(outputs[label], outputs["float"])
        row[f"{label} %"] = (
            100 * np.mean([np.mean((y - e) ** 2) / e.var() for y, e in pairs]) ** 0.5
        )
    del row["nearest kB"]
    return row | {"ratio to nearest": row["int4 %"] / row["nearest %"]}


if __name__ == "__main__":
    tabulate(sys.argv[1:] or USUAL, measure)
