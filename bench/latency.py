"""One image in float32: `net.compile()` beside ncnn. For six classifiers, `net(x)` too.

Usage: python bench/latency.py [MODEL...]
"""

import sys
from tempfile import TemporaryDirectory

from harness import (
    CLASSIFIERS,
    agreement,
    float_graphs,
    images,
    ncnn_function,
    tabulate,
    with_random_weights,
)

import jaxnn
from jaxnn.inspection.timing import race


def beside_ncnn(name: str) -> dict[str, float]:
    with TemporaryDirectory() as folder:
        path = with_random_weights(name, folder)
        ours, theirs = jaxnn.load(path).compile(), ncnn_function(path)
    (x,) = images(name, 1)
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


if __name__ == "__main__":
    tabulate(sys.argv[1:] or float_graphs(), beside_ncnn)
    tabulate(sys.argv[1:] or CLASSIFIERS, called)
