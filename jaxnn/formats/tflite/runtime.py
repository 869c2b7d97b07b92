"""LiteRT itself."""

import importlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from jaxnn.errors import Error
from jaxnn.inspection.runtimes import Arrays, Key, Runtime


class LiteRT(Runtime):
    """A `.tflite` in LiteRT. Its variable tensors, such as an LSTM's, last between calls.

    Args:
        reference: Uses the reference kernels, which define the integer results, and not XNNPACK.
        delegate: If false, uses LiteRT's own fast kernels, and not XNNPACK.
        bf16: Has no effect, as LiteRT has no such mode.
        options: Arguments of LiteRT's `Interpreter`. Without `experimental_preserve_all_tensors`,
            only outputs can be read: the other tensors share their memory.
    """

    name, module = "LiteRT", "ai_edge_litert"

    def __init__(
        self,
        path: Path,
        *,
        threads: int | None = None,
        reference: bool = False,
        delegate: bool = True,
        bf16: bool = False,
        **options: Any,
    ) -> None:
        self.require()
        litert = importlib.import_module(f"{self.module}.interpreter")
        fast = "AUTO" if delegate else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
        resolver = litert.OpResolverType["BUILTIN_REF" if reference else fast]
        defaults = {"num_threads": threads, "experimental_op_resolver_type": resolver}
        try:
            self._interpreter = litert.Interpreter(str(path), **defaults | options)
            inputs = self._interpreter.get_input_details()
            self._shapes: dict[int, tuple[int, ...]] = {}
            # The placeholder of a free size may be too small to run, so that waits for the feeds.
            if not any(-1 in each["shape_signature"][1:] for each in inputs):
                self._interpreter.allocate_tensors()
                self._shapes = {each["index"]: tuple(each["shape"]) for each in inputs}
        except (RuntimeError, ValueError) as error:
            raise Error(f"LiteRT refuses the model: {error}") from None
        self._types = {each["index"]: each["dtype"] for each in inputs}

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {t["name"]: t["index"] for t in reversed(self._interpreter.get_tensor_details())}

    def _index(self, name: Key) -> int:
        if isinstance(name, str) and name not in self._indices:
            raise Error(f"LiteRT has no tensor {name!r}")
        return self._indices[name] if isinstance(name, str) else name

    def blobs(self, feeds: Arrays, names: Iterable[Key]) -> Iterator[np.ndarray]:
        """Feeds are cast to the file's types: a quantised input takes its integers."""
        interpreter, inputs = self._interpreter, {self._index(n): x for n, x in feeds.items()}
        if not self._types.keys() >= inputs.keys():
            raise Error("LiteRT can only be given the model's inputs")
        try:
            for index, x in inputs.items():
                if x.shape != self._shapes.get(index):
                    interpreter.resize_tensor_input(index, x.shape)
            if any(x.shape != self._shapes.get(index) for index, x in inputs.items()):
                interpreter.allocate_tensors()
                self._shapes |= {index: x.shape for index, x in inputs.items()}
            for index, x in inputs.items():
                interpreter.set_tensor(index, np.asarray(x, self._types[index]))
            interpreter.invoke()
            for name in names:
                yield interpreter.get_tensor(self._index(name))
        except (RuntimeError, ValueError) as error:
            raise Error(f"LiteRT fails: {error}") from None
