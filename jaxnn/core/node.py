"""One step of a graph."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from jaxnn.core.op import Op


@dataclass(frozen=True)
class Node:
    """A layer: an operation from named blobs to named blobs."""

    name: str
    op: Op
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    origin: Hashable = None
    """What its loader keeps in order to write it back as it was."""
    constant: bool = False
    """Whether its weights are part of the architecture, and so not to be trained."""

    def renamed(self, inputs: Mapping[str, str] = {}, outputs: Mapping[str, str] = {}) -> Self:
        """With other names for some of its blobs."""
        sources = tuple(inputs.get(name, name) for name in self.inputs)
        return replace(self, inputs=sources, outputs=tuple(outputs.get(n, n) for n in self.outputs))

    def __str__(self) -> str:
        return f"layer {self.name!r} ({repr(self.op.kind)[1:-1]})"
