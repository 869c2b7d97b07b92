"""Layers are written for NumPy's promotion, whichever the caller has chosen for their own code."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax


@contextmanager
def standard_promotion() -> Iterator[None]:
    """Also a decorator, for the rules that JAX applies after a net's call has returned."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
