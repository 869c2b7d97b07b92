"""The files of inputs that a command is given."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from jaxnn import image
from jaxnn.cli.recipe import Recipe
from jaxnn.errors import Error, located, warn
from jaxnn.net import Net
from jaxnn.verification import arrays


def expanded(inputs: Sequence[Path]) -> Iterator[Path]:
    """The files, and the photos and arrays in the folders."""
    for path in inputs:
        with located(path):
            path.stat()
            if not path.is_dir():
                yield path
            elif found := image.files_in(path, also=arrays.SUFFIXES):
                yield from found
            else:
                raise Error("holds no photos or arrays")


def read(path: Path) -> Any:
    return arrays.read_arrays(path) if arrays.holds_arrays(path) else image.load(path)


def recipe_for(net: Net, paths: Sequence[Path], *options: Any) -> Recipe | None:
    """How to prepare the photos, if there are any. It is shown, since a wrong one is no error."""
    if all(map(arrays.holds_arrays, paths)):
        return None
    recipe = Recipe.of(net, *options)
    print(f"input: {recipe}", file=sys.stderr)
    return recipe


@dataclass(frozen=True)
class Samples(Sequence[Any]):
    """Inputs for a net, each read when it is asked for."""

    paths: Sequence[Path]
    recipe: Recipe | None

    @classmethod
    def of(cls, net: Net, inputs: Sequence[Path], *options: Any) -> Self:
        """A file that cannot be read is skipped with a warning."""
        paths = []
        for path in expanded(inputs):
            try:
                read(path)
            except Error as error:
                warn(f"{error}; it is skipped")
            else:
                paths.append(path)
        if not paths:
            raise Error("none of the inputs can be read")
        return cls(paths, recipe_for(net, paths, *options))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: Any) -> Any:
        data = read(path := self.paths[index])
        if not self.recipe or arrays.holds_arrays(path):
            return data
        return self.recipe.normalize(image.resize(data, self.recipe.size or data.shape[:2]))
