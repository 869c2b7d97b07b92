"""One input of each float ONNX model: `net.compile()` beside ONNX Runtime, on all cores.

Usage: python bench/onnx_latency.py [MODEL...]
"""

import json
import sys

import numpy as np
from harness import agreement, corpus, mean_ratio, tabulate

import jaxnn
from jaxnn.cli.process import cores
from jaxnn.formats.onnx.runtime import OnnxRuntime
from jaxnn.inspection.timing import race

FOLDER = corpus() / "onnx"
MODELS = {each["name"]: each for each in json.loads((FOLDER / "manifest.json").read_text())}
FLOATS = [name for name, each in MODELS.items() if "QuantizeLinear" not in each["layer_types"]]


def example(name: str, shape: list[int], dtype: str, range: list[float]) -> np.ndarray:
    """In noise a detector finds nothing, and all-zero results would hide any difference."""
    if len(shape) != 4 or shape[1] != 3:
        return np.asarray(np.random.default_rng(0).uniform(range[0], range[1], shape), dtype)
    photo = jaxnn.image.resize(jaxnn.image.load(corpus() / "images" / "page.png"), shape[2:])
    return np.ascontiguousarray(np.transpose(photo, (2, 0, 1))[None] * (range[1] / 255), dtype)


def compare(name: str) -> dict[str, float]:
    net = jaxnn.load(path := FOLDER / MODELS[name]["files"][0])
    feeds = {each["name"]: example(**each) for each in MODELS[name]["inputs"]}
    ours, theirs, xs = net.compile(), OnnxRuntime(path, threads=cores()), list(feeds.values())
    error = agreement(ours(*xs), theirs(feeds, net.outputs))
    a, b = race({"jaxnn": lambda: ours(*xs), "ORT": lambda: theirs(feeds, net.outputs)}).values()
    return {"jaxnn, ms": a * 1e3, "ONNX Runtime, ms": b * 1e3, "ratio": a / b, "error": error}


def one_input_of_onnx() -> float:
    return mean_ratio(tabulate(FLOATS, compare))


if __name__ == "__main__":
    tabulate(sys.argv[1:] or FLOATS, compare)
