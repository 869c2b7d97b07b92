"""One image in bf16 and int8, beside ncnn's and our float32. Errors are from float32 logits.

Usage: python bench/precision.py [MODEL...]
"""

import sys
from functools import partial
from tempfile import TemporaryDirectory

import jax.numpy as jnp
from harness import CLASSIFIERS, error, images, ncnn_function, tabulate, with_random_weights

import jaxnn
from jaxnn.inspection.timing import race


def compare(name: str, *, int8: bool) -> dict[str, float]:
    x, *others = images(name, 5)
    with TemporaryDirectory() as folder:
        net = jaxnn.load(path := with_random_weights(name, folder)).without_softmax()
        jaxnn.save(net, path)
        expected, single = ncnn_function(path)(x), net.compile()
        if int8:
            jaxnn.save(jaxnn.quantize(net, others, method="minmax"), path)
        ours = jaxnn.load(path).compile(dtype=None if int8 else jnp.bfloat16)
        theirs = ncnn_function(path, use_bf16_storage=not int8, use_bf16_packed=not int8)
    contenders = {"jaxnn": ours, "float32": single, "ncnn": theirs}
    a, b, c = race({key: partial(run, x) for key, run in contenders.items()}).values()
    times = {"jaxnn, ms": a * 1e3, "ratio to float32": a / b, "ratio to ncnn": a / c}
    return times | {"error": error(ours(x), expected), "ncnn's": error(theirs(x), expected)}


if __name__ == "__main__":
    print("bf16")
    tabulate(sys.argv[1:] or CLASSIFIERS, lambda name: compare(name, int8=False))
    print("int8")
    tabulate(sys.argv[1:] or CLASSIFIERS, lambda name: compare(name, int8=True))
