"""The time of a file in its runtime, on a machine whose speed drifts while a search goes on."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from jaxnn.errors import Error, note
from jaxnn.inspection.timing import race
from jaxnn.net import Net
from jaxnn.shrinking.ledger import Ledger
from jaxnn.tasks.runtime import caller

Fed = tuple[Net, dict[str, np.ndarray]]
_THREADS = 1, 0
"""One core is the faster for a small net, and on a busy machine. 0 stands for all."""
_ROUNDS, _DRIFTS = 4, (0.5, 2)


def milliseconds(own: Fed, source: Fed, ledger: Ledger) -> float | None:
    """At the speed that the machine had in the first race, as the source's times tell it."""
    if not own[0].graph.dialect.runtime.installed():
        return None
    with TemporaryDirectory() as first, TemporaryDirectory() as second:
        try:
            openers = caller(*own, Path(first)), caller(*source, Path(second))
            calls = [opened(threads) for opened in openers for threads in _THREADS]
            seconds = race({str(n): call for n, call in enumerate(calls)}, _ROUNDS)
        except Error as error:
            note(f"a time is not measured: {error}")
            return None
    ours, now = np.reshape([*seconds.values()], (2, -1))
    drift = np.clip(now / ledger.get("the source's seconds", now.tolist), *_DRIFTS)
    return 1e3 * float((ours / drift).min())
