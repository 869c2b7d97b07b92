"""Opening and saving models."""

import os
from pathlib import Path
from typing import Literal

from jaxnn.errors import Error, located
from jaxnn.loaders import identify, ncnn
from jaxnn.net import Net, unpack
from jaxnn.passes.initialize import initialize

PathLike = str | os.PathLike[str]


def load(path: PathLike, weights: PathLike | None = None, *, seed: int | None = None) -> Net:
    """Opens a model. Its content decides the format, not its suffix.

    Args:
        path: An ncnn `.param` or `.param.bin`, or a folder that holds one.
        weights: The `.bin`, if it is not the one beside `path`.
        seed: Reads no weights, and draws random ones that keep the activations near 1.
    """
    path = Path(path)
    if weights is not None and seed is not None:
        raise Error(f"{path}: give either `weights` or a `seed` for random ones, not both")
    with located(path):
        if path.is_dir():
            path = identify.model_in(path)
    with located(path):
        graph = ncnn.read_graph(path, identify.model_format(path))
    if seed is not None:
        return Net(graph, initialize(graph, seed))
    return Net(*ncnn.read_weights(graph, path, None if weights is None else Path(weights)))


def save(
    net: Net, path: PathLike, *, storage: Literal["fp32", "fp16", "bf16"] | None = None
) -> None:
    """Writes a net for its runtime. After an exception, the old files are as they were.

    Args:
        net: The net to write.
        path: Ends in `.param` or `.param.bin`. The weights go to the `.bin` beside it.
        storage: The type of the kernels. By default, each is stored as it was.
    """
    path = Path(path)
    with located(path):
        if not isinstance(net, Net):
            raise Error(f"can only save a jaxnn.Net, not {type(net).__name__}")
        files_of(path)
        ncnn.write(*unpack(net), path, storage)


def files_of(path: Path, *, checked: bool = True) -> list[Path]:
    """The files that make up a model of this name, which must have the suffix of a format."""
    if checked and not path.name.lower().endswith(ncnn.SUFFIXES):
        raise Error(f"the name must end in {' or '.join(ncnn.SUFFIXES)}, to pick the format")
    return [path, ncnn.weights_path(path)]
