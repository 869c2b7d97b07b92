"""How the command line sets up JAX. The library itself changes no setting."""

import logging
import math
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import jax
from platformdirs import user_cache_path

from jaxnn.cli.flags import with_flags
from jaxnn.core import disk_cache
from jaxnn.errors import Error
from jaxnn.ops.custom import DEFINITIONS

CACHE_BYTES = 2**30
PATIENCE_SECONDS, _PAUSE_SECONDS = 2.0, 0.2
_COMPILING = "/jax/core/compile/"


@contextmanager
def set_up(*, keeps_traces: bool) -> Iterator[None]:
    """What every command runs within."""
    keep_compiled_programs()
    try:
        with CompileNotice(), Notes(), keeping_traces() if keeps_traces else nullcontext():
            yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "out of memory" not in str(error).lower():
            raise
        detail = f" ({error})" if str(error) else ""
        raise Error(f"out of memory: try a smaller --size or --batch-size{detail}") from None


def cores() -> int:
    """Those that the process may use, within its affinity and its container's quota."""
    from joblib import cpu_count  # It is slow to import, and `jaxnn run` has no use for it.

    return cpu_count()


def keep_compiled_programs() -> None:
    """In the user's cache folder, unless JAX has been told another."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        # JAX can evict only what it wrote under a limit, so the folder must hold nothing else.
        jax.config.update("jax_compilation_cache_dir", str(user_cache_path("jaxnn") / "programs"))
        jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)


def keeping_traces() -> AbstractContextManager[None]:
    """For the commands that only run a model. The key would miss a custom layer's code."""
    if DEFINITIONS or not jax.config.jax_enable_compilation_cache:  # type: ignore[attr-defined]
        return nullcontext()
    return disk_cache.in_folder(user_cache_path("jaxnn") / "traces", CACHE_BYTES)


def use_a_device_for_each_core(batch_size: int) -> None:
    """As many as share a batch equally. It must come before any computation."""
    if jax.config.jax_num_cpu_devices < 0:  # type: ignore[attr-defined]
        with suppress(RuntimeError):  # A program that calls the command has JAX running already.
            count = max(n for n in range(1, cores() + 1) if batch_size % n == 0)
            jax.config.update("jax_num_cpu_devices", count)


def silence_orbax() -> None:
    """Its threads log a traceback each for a failure that it raises as well."""
    for name in ("absl", "asyncio", "concurrent.futures"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    report = sys.unraisablehook

    def unless_late(failure: Any) -> None:
        if "Event loop is closed" not in str(failure.exc_value):  # Writes outlive a failed save.
            report(failure)

    sys.unraisablehook = unless_late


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


class CompileNotice:
    """Says on stderr that JAX is compiling, once that has taken a while."""

    def __init__(self) -> None:
        self._timer: threading.Timer | None = None
        self._since, self._ended, self._depth = 0.0, 0.0, 0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        jax.monitoring.register_scalar_listener(self._start)
        jax.monitoring.register_event_duration_secs_listener(self._end)

    def __exit__(self, *_: object) -> None:
        jax.monitoring.unregister_scalar_listener(self._start)
        jax.monitoring.unregister_event_duration_listener(self._end)
        if self._timer:
            self._timer.cancel()

    def _start(self, event: str, *_: Any, **__: Any) -> None:
        with self._lock:
            self._depth += event.startswith(_COMPILING)
            if self._depth == 1 and event.startswith(_COMPILING):
                now = time.monotonic()
                if now > self._ended + _PAUSE_SECONDS:  # Tracing and compiling are one wait.
                    self._since = now
                if self._since < math.inf:
                    self._timer = threading.Timer(self._since + PATIENCE_SECONDS - now, self._say)
                    self._timer.start()

    def _end(self, event: str, *_: Any, **__: Any) -> None:
        with self._lock:
            self._depth -= event.startswith(_COMPILING)
            if not self._depth and self._timer and event.startswith(_COMPILING):
                self._timer.cancel()
                self._ended = 0.0 if "backend" in event else time.monotonic()

    def _say(self) -> None:
        self._since = math.inf
        print("compiling...", file=sys.stderr, flush=True)
