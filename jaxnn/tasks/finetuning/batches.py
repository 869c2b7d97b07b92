"""Batches that are streamed from disk."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any

import jax
import numpy as np

from jaxnn.data.datasets.dataset import Example

Sampler = Callable[[Iterable[Example], Any], Iterator[Any]]
"""Gives a pytree of arrays for each example, and with a generator it augments them."""


@dataclass(frozen=True)
class Batches:
    """Reads one batch ahead. With a seed, it shuffles and augments, in full batches."""

    examples: Sequence[Example]
    sampler: Sampler
    size: int
    seed: tuple[int, ...] | None = None

    def __len__(self) -> int:
        return -(-len(self.examples) // self.size)

    def __iter__(self) -> Iterator[Any]:
        order, rng = np.arange(len(self.examples)), None
        if self.seed is not None:
            rng = np.random.default_rng(self.seed)
            order = np.resize(rng.permutation(order), len(self) * self.size)
        samples = self.sampler((self.examples[i] for i in order.tolist()), rng)

        def read() -> Any:
            return jax.tree.map(lambda *xs: np.stack(xs), *islice(samples, self.size))

        with ThreadPoolExecutor(1) as reader:
            ahead = reader.submit(read)
            for _ in range(len(self) - 1):
                batch, ahead = ahead.result(), reader.submit(read)
                yield batch
            yield ahead.result()
