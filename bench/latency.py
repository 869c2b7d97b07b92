"""One image in float32: `net.compile()` beside ncnn, from a NumPy input to the finished result.

Usage: python bench/latency.py [MODEL...]
"""

import statistics
import sys
import tempfile

import numpy as np
from harness import CLASSIFIERS, machine, ncnn_function, race, with_random_weights

import jaxnn


def compare(name: str, folder: str) -> float:
    path = with_random_weights(name, folder)
    net, size = jaxnn.load(path), CLASSIFIERS[name]
    x = np.random.default_rng(0).random((3, size, size), np.float32)
    ours = net.compile()
    with ncnn_function(path, net.outputs[0]) as theirs:
        expected = theirs(x)
        error = np.abs(ours(x) - expected).max() / np.abs(expected).max()
        if not error < 1e-4:
            raise SystemExit(f"{name}: the results differ by {error:.1e} of the largest")
        seconds = race({"jaxnn": lambda: ours(x), "ncnn": lambda: theirs(x)})
    ratio = seconds["jaxnn"] / seconds["ncnn"]
    times = "".join(f"{value * 1e3:10.2f}" for value in seconds.values())
    print(f"{name:16}{times}{ratio:8.2f}{error:10.0e}", flush=True)
    return ratio


if __name__ == "__main__":
    print(machine())
    print(f"{'model':16}{'jaxnn, ms':>10}{'ncnn, ms':>10}{'ratio':>8}{'error':>10}")
    with tempfile.TemporaryDirectory() as scratch:
        ratios = [compare(name, scratch) for name in sys.argv[1:] or CLASSIFIERS]
    print(f"{'geometric mean':36}{statistics.geometric_mean(ratios):8.2f}")
