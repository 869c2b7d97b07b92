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
_READERS = 4
"""They start together, since one alone would hold up one device, for which the others then wait.

The number is fixed, so that a seed gives the same batches on any machine.
"""


@dataclass(frozen=True)
class Batches:
    """Reads a few batches ahead. With a seed, it shuffles and augments, in full batches."""

    examples: Sequence[Example]
    sampler: Sampler
    size: int
    seed: tuple[int, ...] | None = None

    def __len__(self) -> int:
        return -(-len(self.examples) // self.size)

    def __iter__(self) -> Iterator[Any]:
        order: Any = np.arange(len(self.examples))
        rngs: Any = [None] * _READERS
        if self.seed is not None:
            rng = np.random.default_rng(self.seed)
            order, rngs = (
                np.resize(rng.permutation(order), len(self) * self.size),
                rng.spawn(_READERS),
            )
        turns = np.arange(len(order)) // self.size % _READERS
        streams = [
            self.sampler((self.examples[i] for i in order[turns == turn].tolist()), rng)
            for turn, rng in enumerate(rngs)
        ]

        def read(samples: Iterator[Any]) -> Any:
            return jax.tree.map(lambda *xs: np.stack(xs), *islice(samples, self.size))

        with ThreadPoolExecutor(_READERS) as readers:
            ready: list[Any] = []
            for first in range(0, len(self), _READERS):
                coming = readers.map(read, streams[: len(self) - first])
                yield from ready
                ready = list(coming)
            yield from ready
