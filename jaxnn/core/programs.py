"""Compiled programs, which go when the last net that can use them does."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from threading import Lock
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from jaxnn.core.graph import Graph

MOST_PROGRAMS = 32
Program = TypeVar("Program")


class Recent:
    """The programs that were used last. JAX frees a program with its `jit` function."""

    def __init__(self) -> None:
        self._programs, self._lock = OrderedDict[Hashable, Any](), Lock()

    def get(self, key: Hashable, make: Callable[[], Program]) -> Program:
        with self._lock:
            if key in self._programs:
                self._programs.move_to_end(key)
                return self._programs[key]
        program = make()
        with self._lock:
            self._programs[key] = program
            if len(self._programs) > MOST_PROGRAMS:
                self._programs.popitem(last=False)
        return program


class Programs(Recent):
    """The programs that all nets with one graph share.

    A net holds them in a static field, which `jit` compares. So all instances are equal, and a
    cache never causes a new trace.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Programs)

    def __hash__(self) -> int:
        return 0

    def __reduce__(self) -> tuple[Any, ...]:
        return programs_of, (self._graph,)


_SHARED = WeakValueDictionary[Graph, Programs]()


def programs_of(graph: Graph) -> Programs:
    return _SHARED.setdefault(graph, Programs(graph))
