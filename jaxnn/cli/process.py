"""How the command line sets up JAX. The library itself changes no setting."""

import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import jax
from platformdirs import user_cache_path

from jaxnn.cli.notices import Notes, compile_notice
from jaxnn.core import disk_cache
from jaxnn.errors import Error
from jaxnn.ops.custom import DEFINITIONS

CACHE_BYTES = 2**30


@contextmanager
def set_up(*, keeps_traces: bool) -> Iterator[None]:
    """What every command runs within."""
    keep_compiled_programs()
    try:
        with compile_notice(), Notes(), keeping_traces() if keeps_traces else nullcontext():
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


def keep_only_slow_programs() -> None:
    """For a command that compiles one for each layer: JAX lists its whole cache to add one."""
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 1.0)


def keeping_traces() -> AbstractContextManager[None]:
    """For the commands that only run a model. The key would miss a custom layer's code."""
    is_wanted = jax.config.jax_enable_compilation_cache  # type: ignore[attr-defined]
    if DEFINITIONS or not is_wanted or jax.default_backend() != "cpu":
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
