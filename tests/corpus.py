"""The real models and photos of the test data."""

import json
import warnings

import numpy as np
from PIL import Image

import jaxnn
from tests.oracle import DATA

FOLDER = DATA / "corpus" if DATA else None
MANIFEST = (
    {m["name"]: m for m in json.loads((FOLDER / "manifest.json").read_text())} if DATA else {}
)


def names(format, *, int8=False):
    return [n for n, m in MANIFEST.items() if m["format"] == format and ("int8" in n) == int8]


def path(name):
    return FOLDER / MANIFEST[name]["files"][0]


def load(name, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is ignored, as in ncnn")  # bench_nanodet_m
        return jaxnn.load(path(name), **options)


def photo(name, size, file="astronaut.jpg"):
    """A photo as the model's application would feed it, `(c, h, w)`."""
    entry = MANIFEST[name]["preprocess"]
    image = Image.open(FOLDER / "images" / file).convert("L" if len(entry["mean"]) == 1 else "RGB")
    pixels = np.atleast_3d(np.float32(image.resize(size[::-1])))
    pixels = pixels[..., ::-1] if entry["order"] == "bgr" else pixels
    return np.float32((pixels - entry["mean"]) * entry["norm"]).transpose(2, 0, 1)


def feeds(name, grow=0):
    """Realistic inputs: a photo where the model takes one. `grow` makes an image larger."""
    rng, result = np.random.default_rng(0), {}
    for entry in MANIFEST[name]["inputs"]:
        shape = entry["shape"]
        if grow:
            shape = [shape[0], shape[1] + grow, shape[2] + 2 * grow]
        if MANIFEST[name]["preprocess"] and MANIFEST[name]["format"] == "ncnn":
            result[entry["name"]] = photo(name, shape[1:])
        else:
            result[entry["name"]] = np.float32(rng.uniform(*entry["range"], shape))
    return result


def computable(graph):
    """The outputs, with the inputs of any layer that cannot run in place of its own."""
    blocked, names = set(), {}
    for node in graph.nodes:
        if node.op.obstacle or blocked.intersection(node.inputs):
            names |= dict.fromkeys(name for name in node.inputs if name not in blocked)
            blocked.update(node.outputs)
    return [name for name in [*names, *graph.outputs] if name not in blocked]
