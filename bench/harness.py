"""What the benchmarks share: the models, the peer and the table of results."""

import json
import multiprocessing
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import jax
import ncnn
import numpy as np

import jaxnn
from jaxnn.cli.process import cores
from jaxnn.files import read_graph
from jaxnn.formats.ncnn.runtime import Ncnn
from jaxnn.passes.cut import before_selection

CLASSIFIERS = "squeezenet mobilenet_v2 mobilenet_v3 shufflenet_v2 resnet18 resnet50".split()  # noqa: SIM905
BATCH = 16
COMMAND = sys.executable, "-m", "jaxnn"


def corpus() -> Path:
    if "JAXNN_TEST_DATA" not in os.environ:
        raise SystemExit("Set JAXNN_TEST_DATA to the folder of test data.")
    return Path(os.environ["JAXNN_TEST_DATA"], "corpus")


@cache
def float_graphs() -> dict[str, tuple[int, ...]]:
    """The graphs of ncnn's own benchmark but the decoders, and the shape at which it runs each."""
    return {
        entry["name"].removeprefix("bench_"): tuple(entry["inputs"][0]["shape"])
        for entry in json.loads((corpus() / "manifest.json").read_bytes())
        if re.fullmatch(r"bench_(?!llm_).*(?<!_int8)", entry["name"])
    }


def with_random_weights(name: str, folder: str) -> Path:
    """Writes a graph with weights, which all contenders then read.

    It ends before a detection layer or a softmax, which may saturate and so hide any difference.
    """
    net = jaxnn.load(corpus() / "ncnn-graphs" / f"bench_{name}.param", seed=0)
    net = net.cut(before_selection(net.graph)).without_softmax()
    jaxnn.save(net, path := Path(folder, f"{name}.param"))
    return path


def images(name: str, count: int) -> np.ndarray:
    return np.random.default_rng(0).random((count, *float_graphs()[name]), np.float32)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return name[1] if name else platform.processor()


def machine() -> str:
    return (
        f"{processor()}, {cores()} cores, jax {jax.__version__} on "
        f"{jax.device_count()} x {jax.devices()[0].device_kind}, ncnn {ncnn.__version__}"
    )


def megabytes(field: str) -> float:
    """This process's `VmRSS`, or its peak, `VmHWM`. Linux only."""
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def in_fresh_process(measure: Callable[..., float], *arguments: Any) -> float:
    """For a time or a peak of memory that nothing compiled or allocated earlier may affect."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def timed_command(*arguments: Any) -> None:
    """Runs `jaxnn`, and prints its time and the largest peak of memory of any command so far."""
    import resource  # Windows lacks it, and can run the other benchmarks.

    start = time.perf_counter()
    subprocess.run([*COMMAND, *arguments], check=True)
    seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{machine()}\n{seconds:.0f} s, peak {usage.ru_maxrss / 1024:.0f} MB")


def ncnn_function(path: Path, **options: Any) -> Callable[[np.ndarray], list[np.ndarray]]:
    """ncnn at its best: packing and Winograd on, all cores, and float32 unless asked otherwise."""
    runtime = Ncnn(
        path, path.with_suffix(".bin"), threads=options.pop("threads", cores()), **options
    )
    graph = read_graph(path)
    return lambda x: runtime({graph.inputs[0]: x}, graph.outputs)


def runtime_function(path: Path) -> Callable[..., list[np.ndarray]]:
    """A file of either format in its own runtime, on one thread, with an array for each input."""
    graph = read_graph(path)
    runtime = graph.dialect.runtime(*graph.dialect.files(path), threads=1)
    return lambda *xs: runtime(dict(zip(graph.inputs, xs)), graph.outputs)


def error(got: Any, expected: Any) -> float:
    """The largest difference, as a fraction of the largest value of its output."""
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True)
    return max(
        float(np.abs(np.float64(y) - e).max() / (np.abs(np.float64(e)).max() or 1))
        for y, e in pairs
    )


def agreement(got: Any, expected: Any) -> float:
    """The error. A race in float32 counts only if it is small."""
    if not (found := error(got, expected)) < 1e-4:
        raise SystemExit(f"The results differ by {found:.1e} of the largest.")
    return found


def tabulate(
    names: Iterable[str], measure: Callable[[str], dict[str, float]]
) -> list[dict[str, float]]:
    """Prints and returns a row of figures for each model, and prints each ratio's mean."""
    print(machine())
    rows: list[dict[str, float]] = []

    def show(label: str, cells: Iterable[str]) -> None:
        padded = (cell.rjust(max(len(column), 8) + 2) for cell, column in zip(cells, rows[0]))
        print(label.ljust(26), *padded, sep="", flush=True)

    for name in names:
        rows.append(row := measure(name))
        if len(rows) == 1:
            show("model", row)
        show(name, (f"{x:.4g}" if x >= 1000 else f"{x:.3g}" for x in row.values()))
        jax.clear_caches()
    means = (statistics.geometric_mean(row[key] or np.nan for row in rows) for key in rows[0])
    show("geometric mean", (f"{x:.2f}" * ("ratio" in key) for key, x in zip(rows[0], means)))
    return rows


def mean_ratio(rows: Iterable[dict[str, float]]) -> float:
    return statistics.geometric_mean(row["ratio"] for row in rows)
