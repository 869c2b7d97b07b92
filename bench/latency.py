"""One image in float32: `net.compile()` beside ncnn, on its benchmark's graphs and real models.

For six classifiers, it also times `net(x)`.

Usage: python bench/latency.py [MODEL...]
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from harness import (
    CLASSIFIERS,
    agreement,
    corpus,
    float_graphs,
    images,
    mean_ratio,
    ncnn_function,
    tabulate,
    with_random_weights,
)

import jaxnn
from jaxnn.inspection.timing import race
from jaxnn.passes.cut import before_selection


def real_models() -> dict[str, dict[str, Any]]:
    """The corpus's float models of one image that ncnn runs, each once."""
    return {
        entry["name"]: entry
        for entry in json.loads((corpus() / "manifest.json").read_bytes())
        if entry["format"] == "ncnn"
        and entry["runs_in_reference"]
        and len(entry["inputs"]) == 1
        and not entry["name"].endswith(("_int8", "_parambin"))
    }


def real(name: str, folder: str) -> tuple[Path, np.ndarray]:
    net, (source,) = jaxnn.load(corpus() / "ncnn" / name), real_models()[name]["inputs"]
    jaxnn.save(net.cut(before_selection(net.graph)), path := Path(folder, "model.param"))
    low, high = source["range"]
    x = np.random.default_rng(0).uniform(low, high, source["shape"])
    return path, x.astype(np.float32)


def graph(name: str, folder: str) -> tuple[Path, np.ndarray]:
    return with_random_weights(name, folder), images(name, 1)[0]


def beside_ncnn(write: Callable[[str, str], Any], name: str) -> dict[str, float]:
    with TemporaryDirectory() as folder:
        path, x = write(name, folder)
        ours, theirs = jaxnn.load(path).compile(), ncnn_function(path)
    error = agreement(ours(x), theirs(x))
    a, b = race({"jaxnn": lambda: ours(x), "ncnn": lambda: theirs(x)}).values()
    return {"jaxnn, ms": a * 1e3, "ncnn, ms": b * 1e3, "ratio": a / b, "error": error}


def called(name: str) -> dict[str, float]:
    with TemporaryDirectory() as folder:
        net = jaxnn.load(with_random_weights(name, folder))
    (x,), compiled = images(name, 1), net.compile()
    error = agreement(net(x), compiled(x))
    a, b = race({"called": lambda: net(x), "compiled": lambda: compiled(x)}).values()
    return {"net(x), ms": a * 1e3, "compiled, ms": b * 1e3, "ratio": a / b, "error": error}


def one_image() -> tuple[float, float, float]:
    """The mean ratios of the six classifiers and of the other graphs, and the worst of all."""
    others = [name for name in float_graphs() if name not in CLASSIFIERS]
    six, rest = (tabulate(names, partial(beside_ncnn, graph)) for names in (CLASSIFIERS, others))
    return mean_ratio(six), mean_ratio(rest), max(row["ratio"] for row in six + rest)


if __name__ == "__main__":
    tables: list[tuple[Any, Any]] = [
        (float_graphs(), partial(beside_ncnn, graph)),
        (real_models(), partial(beside_ncnn, real)),
        (CLASSIFIERS, called),
    ]
    if unknown := set(sys.argv[1:]).difference(*(models for models, _ in tables)):
        raise SystemExit(f"There is no model {', '.join(sorted(unknown))}.")
    for models, measure in tables:
        if names := [name for name in models if name in (sys.argv[1:] or models)]:
            tabulate(names, measure)
