"""One image and a batch of 16 beside PyTorch: with cuDNN if JAX has a GPU, and else on the CPU.

Usage: python bench/beside_pytorch.py [MODEL...]
"""

import sys
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
from harness import BATCH, agreement, images, tabulate, with_random_weights
from pytorch_peer import Peer

import jaxnn
from jaxnn.inspection.timing import race

MODELS = "squeezenet", "mobilenet_v2", "resnet18", "resnet50"


def compare(name: str, count: int) -> dict[str, float]:
    with TemporaryDirectory() as folder:
        net = jaxnn.load(with_random_weights(name, folder)).without_softmax()
    xs, ours, theirs = images(name, count), net.compile(batched=True), Peer(net).predict
    error = agreement(ours(xs), theirs(xs))
    a, b = race({"jaxnn": lambda: np.asarray(ours(xs)), "PyTorch": lambda: theirs(xs)}).values()
    return {"jaxnn, ms": a * 1e3, "PyTorch, ms": b * 1e3, "ratio": a / b, "error": error}


if __name__ == "__main__":
    for size in (1, BATCH):
        print(f"Batches of {size}")
        tabulate(sys.argv[1:] or MODELS, partial(compare, count=size))
