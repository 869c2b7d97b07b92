"""The files of inputs that a command is given."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jax

from jaxnn import image
from jaxnn.core import calling
from jaxnn.errors import Error, located, warn
from jaxnn.loaders import arrays
from jaxnn.net import Net, unpack
from jaxnn.tasks.preprocessing import Preprocessing


def expanded(inputs: Sequence[Path], *suffixes: str) -> Iterator[Path]:
    """The files, and the photos, the arrays and the files of other suffixes in the folders."""
    for path in inputs:
        with located(path):
            path.stat()
            if not path.is_dir():
                yield path
            elif found := image.files_in(path, also=(*arrays.SUFFIXES, *suffixes)):
                yield from found
            else:
                raise Error("holds no photos or arrays")


def read(path: Path) -> Any:
    return arrays.read_arrays(path) if arrays.holds_arrays(path) else image.load(path)


@dataclass(frozen=True)
class Samples(Sequence[Any]):
    """Inputs for a net, each read when it is asked for."""

    paths: Sequence[Path]
    preprocessing: Preprocessing | None = None
    letterbox: bool = False

    @classmethod
    def of(cls, net: Net, inputs: Sequence[Path]) -> Self:
        """A file that cannot be read, or that the net does not take, is skipped with a warning."""
        paths = []
        for path in expanded(inputs):
            try:
                data = read(path)
                if arrays.holds_arrays(path):
                    with located(path):
                        jax.eval_shape(net, calling.bind(unpack(net)[0], [data]))
            except Error as error:
                warn(f"{error}; it is skipped")
            else:
                paths.append(path)
        if not paths:
            raise Error("none of the inputs can be used")
        return cls(paths)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: Any) -> Any:
        data = read(path := self.paths[index])
        if not self.preprocessing or arrays.holds_arrays(path):
            return data
        size = self.preprocessing.size or data.shape[:2]
        fitted = image.letterbox(data, size)[0] if self.letterbox else image.resize(data, size)
        return self.preprocessing.normalize(fitted)
