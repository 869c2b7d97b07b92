"""Where a command writes a model, checked before the work begins."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock
from platformdirs import user_cache_path

from jaxnn import formats
from jaxnn.data.labels import labels_paths
from jaxnn.errors import Error, located
from jaxnn.files import files_of
from jaxnn.loaders.atomic import check_local
from jaxnn.net import Net


@contextmanager
def destination(source: Net, output: Path, *, same_weights: bool = False) -> Iterator[None]:
    """Checks that a model can be written, and keeps other runs from writing it meanwhile.

    With `same_weights`, `save` decides about a `.bin` that is there already, by its content.
    """
    with located(output):
        files = files_of(output)
        for path in files:
            _check_writable(source, path)
        if not same_weights:
            formats.by_name(output).check_destination(output)
    with _locked(files[-1], output):
        yield


def check_table(source: Net, output: Path, table: Path) -> None:
    with located(table):
        _check_writable(source, table)
        taken = map(os.path.realpath, [*files_of(output), *labels_paths(output)])
        if os.path.realpath(table) in taken:
            raise Error("would overwrite a file of the output: choose another name")
        if table.exists() and not source.graph.dialect.quantizer.is_table(table):
            raise Error("would overwrite a file that is not a table: choose another name")


def _check_writable(source: Net, path: Path) -> None:
    check_local(path)
    graph = source.graph
    own = graph.dialect.files(Path(graph.source))
    if path.exists() and any(file.exists() and path.samefile(file) for file in own):
        raise Error(f"would overwrite {path.name} of the source model: choose another name")
    if path.is_dir():
        raise Error(f"cannot replace {path.name}, which is a folder")
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()


@contextmanager
def _locked(file: Path, output: Path) -> Iterator[None]:
    """The lock lies outside the user's folder, and ends with the process."""
    name = hashlib.sha256(os.fsencode(os.path.realpath(file))).hexdigest()[:32]
    with ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(user_cache_path("jaxnn") / "locks" / name, 0))
        except filelock.Timeout:
            raise Error(f"{output}: another run of jaxnn is writing it") from None
        except OSError:
            pass  # A container may have no home folder to write to.
        yield
