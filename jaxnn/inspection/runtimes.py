"""A format's own runtime, as a function from feeds and blob names to NumPy arrays.

Neither this nor a `formats/NAME/runtime.py` imports JAX, so that a process that only runs a runtime
starts quickly.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec
from typing import Any, ClassVar

import numpy as np

from jaxnn.errors import Error

Key = str | int
"""A blob's name in the file, or its index."""
Arrays = Mapping[Any, np.ndarray]


class Runtime(ABC):
    """A model, opened in a runtime. What the runtime refuses is an `Error`."""

    name: ClassVar[str]
    module: ClassVar[str]
    runs_lazily: ClassVar[bool] = False
    """Whether it computes a blob only when asked for it."""

    @classmethod
    def installed(cls) -> bool:
        return find_spec(cls.module) is not None

    @classmethod
    def require(cls) -> None:
        if not cls.installed():
            package = cls.module.replace("_", "-")
            raise Error(f"needs {cls.name}, which is not installed: pip install {package}")

    @abstractmethod
    def blobs(self, feeds: Arrays, names: Iterable[Key]) -> Iterator[np.ndarray]:
        """The named blobs of one run, each as soon as it is known."""

    def __call__(self, feeds: Arrays, names: Iterable[Key]) -> list[np.ndarray]:
        return list(self.blobs(feeds, names))
