"""A limit on the time of some work, which its long loops look at."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_end = ContextVar("end", default=math.inf)


class TimeIsUp(Exception):
    """It is no `Error`, so that nothing takes it for a fault of a model and goes on."""


@contextmanager
def at(end: float) -> Iterator[None]:
    """By `time.monotonic`."""
    token = _end.set(end)
    try:
        yield
    finally:
        _end.reset(token)


def check() -> None:
    if time.monotonic() > _end.get():
        raise TimeIsUp
