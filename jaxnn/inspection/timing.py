"""Timing functions against each other on a noisy machine."""

import math
import time
from collections.abc import Callable, Mapping

import jax

_ROUND_SECONDS, _PAUSE_SECONDS = 0.15, 0.05


def race(contenders: Mapping[str, Callable[[], object]], rounds: int = 5) -> dict[str, float]:
    """Seconds for a call: each one's mean over its best round, with the rounds alternating."""
    best = dict.fromkeys(contenders, math.inf)
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(_PAUSE_SECONDS)  # The other's threads spin for a while after their work.
            jax.block_until_ready(call())
            start, calls = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < _ROUND_SECONDS or not calls:
                jax.block_until_ready(call())
                calls += 1
            best[name] = min(best[name], elapsed / calls)
    return best
