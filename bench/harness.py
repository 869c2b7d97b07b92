"""What the benchmarks share: the models, the peer and the method of timing."""

import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import ncnn
import numpy as np

import jaxnn
from jaxnn.runtimes import Ncnn

CLASSIFIERS = {
    "squeezenet": 227,
    "mobilenet_v2": 224,
    "mobilenet_v3": 224,
    "shufflenet_v2": 224,
    "resnet18": 224,
    "resnet50": 224,
}
"""The graphs of ncnn's own benchmark, and the size at which it runs them."""


def corpus() -> Path:
    if "JAXNN_TEST_DATA" not in os.environ:
        raise SystemExit("Set JAXNN_TEST_DATA to the folder of test data.")
    return Path(os.environ["JAXNN_TEST_DATA"], "corpus")


def with_random_weights(name: str, folder: str) -> Path:
    """Writes a benchmark graph with weights, which both contenders then read."""
    path = Path(folder, f"{name}.param")
    jaxnn.save(jaxnn.load(corpus() / "ncnn-graphs" / f"bench_{name}.param", seed=0), path)
    return path


def machine() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return (
        f"{name[1] if name else platform.processor()}, {os.cpu_count()} cores, "
        f"jax {jax.__version__} on {jax.default_backend()}, ncnn {ncnn.__version__}"
    )


def ncnn_function(path: Path, output: str, **options: Any) -> Callable[[np.ndarray], np.ndarray]:
    """ncnn at its best: packing and Winograd on, all cores, and float32 unless asked otherwise."""
    runtime = Ncnn(path, path.with_suffix(".bin"), **{"threads": os.cpu_count()} | options)
    (source,) = jaxnn.load(path).inputs
    return lambda x: runtime({source: x}, [output])[0]
