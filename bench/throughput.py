"""A batch of 16, for each image: `net.compile(batched=True)` beside ncnn at its best.

Usage: python bench/throughput.py [MODEL...]
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from tempfile import TemporaryDirectory

import ncnn
import numpy as np
from harness import (
    BATCH,
    CLASSIFIERS,
    agreement,
    images,
    mean_ratio,
    ncnn_function,
    tabulate,
    with_random_weights,
)

import jaxnn
from jaxnn.cli.process import cores, use_a_device_for_each_core
from jaxnn.inspection.timing import race


def compare(name: str) -> dict[str, float]:
    with TemporaryDirectory() as folder:
        path = with_random_weights(name, folder)
        net, whole = jaxnn.load(path), ncnn_function(path)
        singles = [ncnn_function(path, threads=1) for _ in range(cores())]
        batching = ncnn.Net()
        batching.opt.num_threads = cores()
        batching.opt.use_fp16_packed = batching.opt.use_fp16_storage = False
        batching.opt.use_fp16_arithmetic = batching.opt.use_bf16_storage = False
        batching.load_param(str(path))
        batching.load_model(str(path.with_suffix(".bin")))
    xs, ours = images(name, BATCH), net.compile(batched=True)

    def as_a_batch() -> np.ndarray:
        with batching.create_extractor() as extractor:
            extractor.input(net.inputs[0], ncnn.Mat(xs, batch_index=0).clone())
            return np.array(extractor.extract(net.outputs[0])[1].numpy(batch_index=0))

    error = agreement(ours(xs), as_a_batch())
    with ThreadPoolExecutor(cores()) as pool:
        parts = np.array_split(xs, cores())
        contenders = {
            "jaxnn": lambda: ours(xs),
            "threads": lambda: list(map(whole, xs)),
            "batch": as_a_batch,
            "per core": lambda: list(pool.map(lambda f, part: list(map(f, part)), singles, parts)),
        }
        times = {f"{key}, ms": x * 1e3 / BATCH for key, x in race(contenders).items()}
    first, *others = times.values()
    return times | {"ratio": first / min(others), "error": error}


def batch_of_16() -> float:
    use_a_device_for_each_core(BATCH)
    return mean_ratio(tabulate(CLASSIFIERS, compare))


if __name__ == "__main__":
    use_a_device_for_each_core(BATCH)
    tabulate(sys.argv[1:] or CLASSIFIERS, compare)
