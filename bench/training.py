"""A training step on a batch of 16, for each image, beside PyTorch on the same kind of device.

`fit` is a whole step with Adam. `grad` is a user's own `jax.jit(nnx.grad(...))`, beside PyTorch's
forward and backward passes. Peak memory is that of a fresh process, compiling included.

Usage: JAX_NUM_CPU_DEVICES=CORES python bench/training.py [MODEL...]
"""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from harness import (
    BATCH,
    agreement,
    error,
    images,
    in_fresh_process,
    machine,
    megabytes,
    tabulate,
    with_random_weights,
)
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxnn
from jaxnn.cli.process import cores
from jaxnn.inspection.timing import race

MODELS = "squeezenet", "mobilenet_v2", "resnet18"
RATE, STEPS = 1e-6, 6
LABELS = np.arange(BATCH, dtype=np.int32)


def loss(net: jaxnn.Net, batch: Any) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(net)(batch[0]), batch[1]).mean()


def own_gradient(net: jaxnn.Net, xs: np.ndarray) -> Callable[[], Any]:
    mesh, gradient = Mesh(jax.devices(), "batch"), jax.jit(nnx.grad(loss))
    net = jax.device_put(net, NamedSharding(mesh, PartitionSpec()))
    split = NamedSharding(mesh, PartitionSpec("batch"))
    return lambda: gradient(net, jax.device_put((xs, LABELS), split))


def fit(net: jaxnn.Net, loss: Any, batch: Any, between: Callable[[], Any]) -> tuple[float, float]:
    """The seconds of its best step, and of the best call of what runs between its steps."""
    times = []

    def batches() -> Iterator[Any]:
        for _ in range(STEPS):
            start = time.perf_counter()
            yield batch
            jax.block_until_ready(jax.live_arrays())  # The update may still be under way.
            middle = time.perf_counter()
            between()
            times.append((middle - start, time.perf_counter() - middle))
            time.sleep(0.05)  # PyTorch's threads spin for a while after their work.

    jaxnn.fit(net, batches(), loss, optax.adam(RATE), chunked=True, progress=False)
    ours, theirs = np.min(times, 0)
    return ours, theirs


def in_pytorch(net: jaxnn.Net, xs: np.ndarray) -> Any:
    from pytorch_peer import Trainer  # Only the process that measures PyTorch should hold it.

    return Trainer(net, xs, LABELS, RATE)


def peak(contender: str, path: Path) -> float:
    net, xs = jaxnn.load(path).without_softmax(), images(path.stem, BATCH)
    before = megabytes("VmRSS")
    if contender == "fit":
        fit(net, loss, (xs, LABELS), lambda: None)
    else:
        step = own_gradient(net, xs) if contender == "grad" else in_pytorch(net, xs).step
        for _ in range(2):
            jax.block_until_ready(step())
    return megabytes("VmHWM") - before


def _gradient_times(net: jaxnn.Net, xs: np.ndarray, peer: Any) -> list[float]:
    ours = own_gradient(net, xs)
    peer.gradients()
    first = next(node.name for node in net.graph.nodes if node.name in net.weights)
    agreement(jax.vmap(net)(xs[:1]), peer.model.predict(xs[:1]))
    # A ReLU whose input rounds to the other side of 0 changes a gradient noticeably.
    if (
        error(ours()["weights"][first]["bias"][...], peer.model.parameters[1].grad.cpu().numpy())
        > 1e-2
    ):
        raise SystemExit("The gradients differ.")
    return list(race({"jaxnn": ours, "peer": peer.gradients}, 3).values())


def fit_memory() -> float:
    """The peak of `fit` on ResNet-18 over PyTorch's."""
    os.environ["JAX_NUM_CPU_DEVICES"] = str(cores())  # For the fresh processes.
    with TemporaryDirectory() as folder:
        path = with_random_weights("resnet18", folder)
        ours, theirs = (in_fresh_process(peak, kind, path) for kind in ("fit", "PyTorch"))
    print(f"fit: {ours:.0f} MB, PyTorch: {theirs:.0f} MB")
    return ours / theirs


def own_gradients() -> float:
    """The time of one's own `jit(grad)` over PyTorch's, as the geometric mean of three nets."""
    jax.config.update("jax_num_cpu_devices", cores())
    print(machine())
    ratios = []
    for name in MODELS:
        with TemporaryDirectory() as folder:
            net = jaxnn.load(with_random_weights(name, folder)).without_softmax()
        xs = images(name, BATCH)
        ours, theirs = _gradient_times(net, xs, in_pytorch(net, xs))
        ratios.append(ours / theirs)
        print(f"{name}: {ours * 1e3:.0f} ms, PyTorch: {theirs * 1e3:.0f} ms")
    return statistics.geometric_mean(ratios)


def compare(name: str) -> dict[str, float]:
    with TemporaryDirectory() as folder:
        net = jaxnn.load(path := with_random_weights(name, folder)).without_softmax()
        kinds = ("fit", "grad", "PyTorch") if jax.default_backend() == "cpu" else ()
        peaks = {f"{kind}, MB": in_fresh_process(peak, kind, path) for kind in kinds}
    xs = images(name, BATCH)
    peer = in_pytorch(net, xs)
    gradient, backward = _gradient_times(net, xs, peer)
    step, peer_step = fit(net, loss, (xs, LABELS), peer.step)
    each = 1e3 / BATCH
    return {
        "fit, ms": step * each,
        "PyTorch's step": peer_step * each,
        "fit's ratio": step / peer_step,
        "grad, ms": gradient * each,
        "PyTorch's": backward * each,
        "grad's ratio": gradient / backward,
        **peaks,
    }


if __name__ == "__main__":
    tabulate(sys.argv[1:] or MODELS, compare)
