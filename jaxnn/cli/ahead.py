"""Compiling for the next photos' sizes on other cores, while one photo runs."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice
from typing import Any, TypeVar

File = TypeVar("File")

_MOST_THREADS = 3
"""Tracing holds Python's lock for a third of the work, so more would only take memory."""


def prepared(
    files: Iterable[File], size_of: Callable[[File], Any], prepare: Callable[[Any], object]
) -> Iterator[File]:
    """The files in their order, each once `prepare` has run for its size, if it has one."""
    with ThreadPoolExecutor(threads := min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        job_for = cache(lambda size: pool.submit(prepare, size))
        started = ((file, job_for(size) if (size := size_of(file)) else None) for file in files)
        waiting = deque(islice(started, threads))
        while waiting:
            waiting.extend(islice(started, 1))
            file, job = waiting.popleft()
            if job:
                job.exception()  # Only waits: a failure is reported when the file runs.
            yield file
