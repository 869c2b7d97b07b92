"""`jaxnn bench`."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn.cli import arguments, process
from jaxnn.cli.models import summary_at
from jaxnn.errors import Error, located, printable, warn
from jaxnn.files import load
from jaxnn.inspection.timing import race
from jaxnn.inspection.verification.inputs import random_feeds
from jaxnn.tasks.runtime import caller


def bench(args: arguments.Bench) -> None:
    process.use_a_device_for_each_core(args.batch_size)
    jax.config.update("jax_enable_compilation_cache", False)  # It would hide the compile time.
    net = load(args.model, seed=0 if args.random_weights else None)
    graph = net.graph
    shapes = tuple(summary_at(graph, args.size, args.shape).inputs.values())
    with located(graph.source):
        feeds, _ = random_feeds(replace(graph, input_shapes=shapes), seed=0)
    batch = {name: np.stack([x] * args.batch_size) for name, x in feeds.items()}
    dtype, device = jnp.bfloat16 if args.bf16 else None, jax.devices()[0]
    print(f"{printable(device.device_kind)}, {process.cores()} cores, jax {jax.__version__}")
    for name, x in feeds.items():
        print(f"input {printable(name)} {x.shape}", flush=True)

    start = time.perf_counter()
    jax.block_until_ready((single := net.compile(dtype=dtype))(feeds))
    compiling = time.perf_counter() - start
    batched = net.compile(batched=True, dtype=dtype)
    contenders = {"jaxnn": (lambda: single(feeds), lambda: batched(batch))}
    kind = graph.dialect.runtime
    with TemporaryDirectory() as folder, ThreadPoolExecutor(process.cores()) as pool:
        try:
            kind.require()
            one, each = _in_runtime(partial(caller(net, feeds, Path(folder)), bf16=args.bf16))
            contenders[kind.name] = one, lambda: list(pool.map(each, range(args.batch_size)))
        except Error as error:
            warn(f"is measured alone: {error}")
        latency, throughput = (race({k: v[i] for k, v in contenders.items()}) for i in (0, 1))
    rates = f"inputs/s, batch {args.batch_size}"
    print(f"\n{'':8}{'one input, ms':>16}{rates:>20}{'compiling, s':>15}")
    for name in contenders:
        # The runtime goes through a batch in whichever way is faster.
        rate = max(args.batch_size / throughput[name], 0 if name == "jaxnn" else 1 / latency[name])
        waited = f"{compiling:15.1f}" if name == "jaxnn" else ""
        print(f"{name:8}{latency[name] * 1e3:16.3f}{rate:20.1f}{waited}")


def _in_runtime(opened: Callable[..., Any]) -> tuple[Callable[[], Any], Callable[[int], Any]]:
    """A run on all cores, and a run on one that any thread may start."""
    own = threading.local()

    def on_one_core(_: int) -> Any:
        own.run = getattr(own, "run", None) or opened(1)
        return own.run()

    return opened(), on_one_core
