"""`optimize` on the test data's float models: their layers, and the error in their runtime.

Usage: python bench/optimize.py [NCNNOPTIMIZE], the path of ncnn's own tool if you have built it.
"""

import json
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from harness import corpus, error, runtime_function

import jaxnn
from jaxnn.files import files_of
from jaxnn.passes.cut import before_selection


def models() -> Iterator[tuple[str, jaxnn.Net, list[np.ndarray]]]:
    """Each model that its runtime runs, with an input. Graphs without weights get random ones."""
    rng = np.random.default_rng(0)
    for entry in json.loads((corpus() / "manifest.json").read_bytes()):
        if entry["runs_in_reference"] and "_llm_" not in entry["name"]:
            seed = 0 if entry["format"] == "ncnn-graph" else None
            net = jaxnn.load(corpus() / entry["files"][0], seed=seed)
            given = {x["name"]: x for x in entry["inputs"]}
            inputs = [given[name] for name in net.inputs if name in given] or entry["inputs"]
            xs = [rng.uniform(x["range"][0], x["range"][1], x["shape"]) for x in inputs]
            yield entry["name"], net, [np.asarray(x, np.float32) for x in xs]


def results(net: jaxnn.Net, path: Path, xs: list[np.ndarray]) -> Any:
    """In the runtime, up to a detection layer."""
    jaxnn.save(net.cut(before_selection(net.graph)), path)
    return runtime_function(path)(*xs)


def layers(path: Path) -> int:
    return len(jaxnn.load(path).graph.nodes)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(f"{'model':32}  layers  jaxnn  ncnnoptimize  error")
    for name, net, xs in models():
        if (graph := net.graph).is_quantized or any(n.op.unsupported for n in graph.nodes):
            continue
        with TemporaryDirectory() as folder:
            a, b, c = (Path(folder, x + graph.dialect.suffixes[0]) for x in "abc")
            jaxnn.save(net, a)
            jaxnn.save(tidy := jaxnn.optimize(net), b)
            counts: list[Any] = [layers(a), layers(b), ""]
            if sys.argv[1:] and a.suffix == ".param":
                subprocess.run(
                    [sys.argv[1], *files_of(a), *files_of(c), "0"], capture_output=True, timeout=60
                )
                counts[2] = int(c.read_text().split()[1]) if c.exists() else "fails"
            found = error(results(tidy, b, xs), results(net, a, xs))
        print(f"{name:32}{counts[0]:8}{counts[1]:7}{counts[2]:>14}  {found:.0e}", flush=True)
