"""Running a net on photos of many sizes, each of which needs a program of its own."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxnn.core import Shape, disk_cache
from jaxnn.core.programs import Recent
from jaxnn.layers import cpu
from jaxnn.layers.cpu import xla
from jaxnn.net import Net, dtype_of

QUICK_ELEMENTS = 2**21
"""On so much input, a quick program loses about the time that it saved in compiling."""


class QuickAtFirst:
    """Runs the `lax` definitions, hardly optimised, until a size has earned `compiled`."""

    def __init__(self, net: Net, compiled: Callable[[Any], Any]) -> None:
        self._net, self._compiled = jax.tree.map(np.array, net), compiled
        self._programs, self._elements = Recent(), Counter[Shape]()

    def __call__(self, x: Any) -> Any:
        if not cpu.in_use() or not isinstance(x, np.ndarray | jax.Array):
            return self._compiled(x)
        self._elements[x.shape] += x.size
        if self._elements[x.shape] > QUICK_ELEMENTS:
            return self._compiled(x)
        program = self._programs.get((x.shape, x.dtype), lambda: self._quick_program(x))
        return program(x)

    def _quick_program(self, x: Any) -> Callable[[Any], Any]:
        weights, structure = jax.tree.flatten(net := self._net)
        options = cpu.compiler_options() | xla.quick_options()

        def run(weights: list[Any], x: Any) -> Any:
            return jax.tree.unflatten(structure, weights)(x)

        with cpu.disabled():
            program = disk_cache.compiled(run, (weights, x), options, net.graph, dtype_of(net))
        return partial(program, weights)
