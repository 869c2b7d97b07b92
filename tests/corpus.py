"""The real models and photos of the test data."""

import json
import warnings

import numpy as np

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
    recipe = MANIFEST[name]["preprocess"] or {"order": "gray", "norm": 1 / 255}
    pixels = jaxnn.image.resize(jaxnn.image.load(FOLDER / "images" / file), size)
    return jaxnn.image.normalize(pixels, **recipe)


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


def tflite_inputs(name):
    """Realistic inputs in the file's own types: a photo where the model takes one."""
    rng, entry, result = np.random.default_rng(0), MANIFEST[name], []
    for each in entry["inputs"]:
        if entry["preprocess"]:
            x = photo(name, each["shape"][1:3]).transpose(1, 2, 0)[None]
        else:
            x = rng.uniform(*each["range"], each["shape"])
        result.append(x.astype(each["dtype"]))
    return result
