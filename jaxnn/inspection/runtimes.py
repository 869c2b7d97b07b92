"""ncnn and LiteRT themselves, each as a function from feeds and blob names to NumPy arrays.

This imports no JAX, so that a process that only runs a runtime starts quickly.
"""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from jaxnn.errors import Error

Key = str | int
"""A blob's name in the file, or its index."""
Arrays = Mapping[Any, np.ndarray]

_BINARY_MAGIC = (7767517).to_bytes(4, "little")
_INTEGERS = (np.int32, np.int8)
_HALF_PRECISION = ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_packed", "bf16_storage")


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


class Ncnn(Runtime):
    """A `.param` or a `.param.bin` in ncnn, in float32.

    Args:
        weights: The `.bin`. With None, all weights are zero.
        options: Fields of `ncnn.Option`. Without `lightmode=False`, ncnn frees or overwrites a
            blob once a layer has used it.
    """

    name = module = "ncnn"
    runs_lazily = True

    def __init__(
        self,
        path: Path,
        weights: Path | None,
        *,
        threads: int | None = None,
        bf16: bool = False,
        **options: Any,
    ) -> None:
        self.require()
        self._ncnn = ncnn = importlib.import_module(self.module)
        self._net = net = ncnn.Net()
        flags = (f"use_{flag}" for flag in _HALF_PRECISION)
        defaults: dict[str, Any] = {flag: False for flag in flags if hasattr(net.opt, flag)}
        defaults["use_bf16_storage"] = bf16
        if threads is not None:
            defaults["num_threads"] = threads
        for option, value in (defaults | options).items():  # Layers read them as they are loaded.
            setattr(net.opt, option, value)
        with path.open("rb") as file:
            self._by_index = file.read(4) == _BINARY_MAGIC
        if (net.load_param_bin if self._by_index else net.load_param)(str(path)):
            raise Error("ncnn refuses the graph")
        if net.load_model(str(weights) if weights else ncnn.DataReaderFromEmpty()):
            raise Error("ncnn refuses the weights")

    def _key(self, name: Key) -> Key:
        return int(name) if self._by_index else name

    def blobs(self, feeds: Arrays, names: Iterable[Key]) -> Iterator[np.ndarray]:
        """Feeds go in as float32, bar int32 and int8. An empty blob is `(0,)`."""
        with self._net.create_extractor() as extractor:
            for name, x in feeds.items():
                # A Mat borrows the memory, and ignores its strides.
                x = np.ascontiguousarray(x, x.dtype if x.dtype in _INTEGERS else np.float32)
                if extractor.input(self._key(name), self._ncnn.Mat(x).clone()):
                    raise Error(f"ncnn has no blob {name!r}")
            for name in names:
                status, mat = extractor.extract(self._key(name))
                if status:
                    raise Error(f"ncnn fails with status {status}")
                if mat.empty():  # As an array, it would crash the process.
                    yield np.zeros(0, np.float32)
                else:
                    yield np.array(mat.numpy(batch_index=0) if getattr(mat, "n", 1) > 1 else mat)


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
