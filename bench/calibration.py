"""The error of int8 with each method of calibration, on every float model of the corpus.

Usage: python bench/calibration.py [MODEL...]

A model of photos gets random crops of the corpus's, and any other gets uniform noise. The error is
the root mean square at the logits as a fraction of their deviation, in the model's own runtime,
on as many other samples, or on 512 where the outputs are too few to average out.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from harness import corpus, runtime_function, tabulate

import jaxnn
from jaxnn.files import read_graph
from jaxnn.net import derive
from jaxnn.passes.logits import up_to_logits
from jaxnn.quantization.calibration import METHODS

SAMPLES, MORE_SAMPLES, FEW_OUTPUTS = 32, 512, 1000
MANIFEST = {m["name"]: m for m in json.loads((corpus() / "manifest.json").read_bytes())}
PHOTOS = [jaxnn.image.load(path) for path in jaxnn.image.files_in(corpus() / "images")]


def sample(entry: dict[str, Any], rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    if not entry["preprocess"]:
        return tuple(
            rng.uniform(x["range"][0], x["range"][1], tuple(x["shape"])).astype(np.float32)
            for x in entry["inputs"]
        )
    photo, shape = PHOTOS[rng.integers(len(PHOTOS))], entry["inputs"][0]["shape"]
    size = (np.array(photo.shape[:2]) * rng.uniform(0.4, 1)).astype(int)
    top, left = rng.integers(photo.shape[:2] - size + 1)
    crop = jaxnn.image.resize(photo[top : top + size[0], left : left + size[1]], shape[1:3])
    x = np.asarray(jaxnn.image.normalize(crop, **entry["preprocess"]))
    return (x if entry["format"] == "ncnn" else x.transpose(1, 2, 0)[None],)


def measure(name: str) -> dict[str, float]:
    entry, rng = MANIFEST[name], np.random.default_rng(0)
    net = jaxnn.load(corpus() / entry["files"][0])
    net = derive(net, up_to_logits(net.graph))
    calibration, tests = ([sample(entry, rng) for _ in range(SAMPLES)] for _ in range(2))
    if sum(y.size for y in jax.tree.leaves(jax.eval_shape(net, *tests[0]))) < FEW_OUTPUTS:
        tests += [sample(entry, rng) for _ in range(MORE_SAMPLES - SAMPLES)]

    def outputs(model: jaxnn.Net) -> list[np.ndarray]:
        with tempfile.TemporaryDirectory() as folder:
            jaxnn.save(
                model, path := Path(folder, "model" + net.graph.dialect.suffixes[0]), storage="fp32"
            )
            run = runtime_function(path)
            return [np.stack(ys) for ys in zip(*(run(*xs) for xs in tests))]

    expected, errors = outputs(net), {}
    for method in METHODS:
        pairs = zip(outputs(jaxnn.quantize(net, calibration, method=method)), expected)  # type: ignore[arg-type]
        errors[method] = 100 * np.mean([np.mean((y - e) ** 2) / e.var() for y, e in pairs]) ** 0.5
    return errors | {"ratio to the best": errors["auto"] / min(errors[m] for m in METHODS[1:])}


def is_float(entry: dict[str, Any]) -> bool:
    has_weights = not entry["name"].endswith("parambin") and "graphs" not in entry["files"][0]
    is_measurable = has_weights and entry["runs_in_reference"]
    return is_measurable and not read_graph(corpus() / entry["files"][0]).is_quantized


if __name__ == "__main__":
    tabulate(sys.argv[1:] or [name for name, entry in MANIFEST.items() if is_float(entry)], measure)
