"""How the command line sets up JAX. The library itself changes no setting."""

import os
from contextlib import suppress

import jax
from platformdirs import user_cache_dir


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def keep_compiled_programs() -> None:
    """In the user's cache folder, unless JAX has been told another."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", user_cache_dir("jaxnn"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)


def use_a_device_for_each_core(batch_size: int) -> None:
    """As many as share a batch equally. It must come before any computation."""
    if jax.config.jax_num_cpu_devices < 0:  # type: ignore[attr-defined]
        with suppress(RuntimeError):  # A program that calls the command has JAX running already.
            count = max(n for n in range(1, cores() + 1) if batch_size % n == 0)
            jax.config.update("jax_num_cpu_devices", count)
