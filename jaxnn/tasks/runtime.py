"""Running a net in the runtime of its format."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxnn.core import Graph, Job, Shape, calling
from jaxnn.inspection.summary.report import Summary
from jaxnn.net import Net, unpack


def in_runtime(net: Net) -> Callable[[Any], list[np.ndarray]]:
    """From a sample, as a call takes it, to the real values of its outputs."""
    graph, weights = unpack(net.cut(net.outputs, net.inputs))
    graph.dialect.runtime.require()
    (name,), batch = graph.inputs, graph.dialect.batch_shape

    @cache
    def opened(shape: Shape) -> tuple[Any, Job]:
        with tempfile.TemporaryDirectory() as folder:
            model = replace(graph, input_shapes=(shape,)), weights
            job = graph.dialect.job(model, graph.outputs, Path(folder), as_loaded=False)
            return graph.dialect.runtime(*job.files), job

    def run(x: np.ndarray) -> list[np.ndarray]:
        is_whole = graph.dialect.whole_shape(graph, name, x.shape) == x.shape
        runtime, job = opened(shape := x.shape if is_whole else (*batch, *x.shape))
        ys = runtime(
            {job.keys[name]: graph.tensor(name).quantize(x.reshape(shape))},
            [job.keys[n] for n in graph.outputs],
        )
        real = (graph.tensor(n).dequantize(y) for n, y in zip(graph.outputs, ys))
        return [y[0] if not is_whole and y.shape[:1] == batch else y for y in real]

    return run


def whole_feeds(graph: Graph, sample: Any) -> dict[str, np.ndarray]:
    """A sample in the shapes that the runtime takes."""
    given: Any = next(calling.each(graph, [sample]))
    whole = graph.dialect.whole_shape
    return {name: np.reshape(x, whole(graph, name, x.shape)) for name, x in given.items()}


def summary_for(net: Net, feeds: dict[str, np.ndarray]) -> Summary:
    return net.summary(*(feeds[name].shape if name in feeds else None for name in net.inputs))


def caller(net: Net, feeds: dict[str, np.ndarray], folder: Path) -> Callable[..., Callable]:
    """For timing: from a runtime's options to a call with those feeds, by default on all cores."""
    from joblib import cpu_count  # It is slow to import, and `jaxnn run` has no use for it.

    graph, weights = unpack(net.cut(net.outputs, net.inputs))
    job = graph.dialect.job((graph, weights), graph.outputs, folder, as_loaded=False)
    arrays = {job.keys[name]: graph.tensor(name).quantize(x) for name, x in feeds.items()}
    names = [job.keys[name] for name in graph.outputs]

    def opened(threads: int = 0, bf16: bool = False) -> Callable[[], Any]:
        runtime = graph.dialect.runtime(*job.files, threads=threads or cpu_count(), bf16=bf16)
        runtime(arrays, names)
        return partial(runtime, arrays, names)

    return opened
