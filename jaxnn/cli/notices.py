"""What a command says on stderr while it works."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

from jaxnn.cli.flags import with_flags

PATIENCE_SECONDS, _TICK_SECONDS = 1.5, 0.05
_COMPILING = "/jax/core/compile/"


@contextmanager
def counter(noun: str) -> Iterator[Callable[[], None]]:
    """A line in a terminal, which counts the calls of the function that this gives."""
    console = Console(stderr=True)
    with Progress(
        SpinnerColumn(),
        f"{{task.completed}} {noun}",
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as line:
        yield partial(line.advance, line.add_task(noun))


@contextmanager
def compile_notice() -> Iterator[None]:
    """Says once that JAX is compiling, when that and tracing have taken a while in all."""
    under_way, done = list[str](), threading.Event()

    def start(event: str, *_: Any, **__: Any) -> None:
        if event.startswith(_COMPILING):
            under_way.append(event)

    def end(event: str, *_: Any, **__: Any) -> None:
        if event in under_way:
            under_way.remove(event)

    def watch() -> None:
        waited = 0.0
        while not done.wait(_TICK_SECONDS):
            if (waited := waited + _TICK_SECONDS * bool(under_way)) > PATIENCE_SECONDS:
                return print("compiling...", file=sys.stderr, flush=True)

    jax.monitoring.register_scalar_listener(start)
    jax.monitoring.register_event_duration_secs_listener(end)
    threading.Thread(target=watch).start()
    try:
        yield
    finally:
        done.set()
        jax.monitoring.unregister_scalar_listener(start)
        jax.monitoring.unregister_event_duration_listener(end)


class Notes(logging.Handler):
    """Shows each of the library's notes on stderr, once."""

    def __enter__(self) -> None:
        self._logger, self._shown = logging.getLogger("jaxnn"), set[str]()
        self._logger.setLevel(logging.INFO)
        self._logger.addHandler(self)
        self._logger.propagate = False  # Orbax gives the root logger a handler of its own.

    def __exit__(self, *_: object) -> None:
        self._logger.setLevel(logging.NOTSET)
        self._logger.removeHandler(self)
        self._logger.propagate = True

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._shown:
            self._shown.add(message)
            print(with_flags(message), file=sys.stderr, flush=True)
