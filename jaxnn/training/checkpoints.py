"""Orbax checkpoints of a training run."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from itertools import compress
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from jaxnn.errors import Error, located
from jaxnn.loaders.atomic import check_local
from jaxnn.training.history import History

Tree = TypeVar("Tree")

VERSION = 2
"""Version 1 has `arrays`, a list, and `about`: the version, each array's path, and the history.
In version 2 the list holds only the bytes of all arrays, and `about` has their `types`: Orbax takes
some milliseconds for each array, and compiles a program for each shape on several devices.

A list, since Orbax would take layer names for numbers or for file names. A checkpoint may lack the
arrays `started_at_zero` of `relative_adam`, which are then false, and those of a file's other entry
points, which have `::` in their layers' names and then stay as they are. So do
TFLite's `blob_scales`.
"""
_OPTIONAL = re.compile(r"/(started_at_zero|blob_scales)/|(^|/)\d+::")
_ENTRIES = "arrays", "commit_success.txt", "_CHECKPOINT_METADATA", "about"
"""What Orbax writes for an epoch. `about` marks it as jaxnn's, and so is deleted last."""


class Checkpoints:
    """The last finished epoch of a run, in a folder that is named by its number.

    Orbax's `CheckpointManager` would take any folder with a number for its own, and delete it.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        with located(folder):
            check_local(folder)
            self._folder = Path(folder).resolve()
            self._folder.mkdir(parents=True, exist_ok=True)

    def _saved(self) -> list[Path]:
        found = (path.parent.parent for path in self._folder.glob("*/about/metadata"))
        own = (p for p in found if p.name.isdecimal() and (p / "_CHECKPOINT_METADATA").exists())
        return sorted(own, key=lambda path: int(path.name))

    def check_room(self, epochs: int) -> None:
        """Refuses a folder in which something else has the name of an epoch."""
        saved = self._saved()
        done = int(saved[-1].name) if saved else 0
        for path in self._folder.iterdir():
            if path.name.isdecimal() and done < int(path.name) <= epochs:
                raise Error(f"{path}: is not a checkpoint of jaxnn's: choose another folder")

    def save(self, tree: Any, history: History) -> None:
        import orbax.checkpoint as ocp  # It takes a second, so only when it is needed.

        arrays = [np.asarray(_numbers(x)) for x in jax.tree.leaves(tree)]
        about = {"version": VERSION, "arrays": _described(tree), "history": asdict(history)}
        about["types"] = [(x.dtype.name, x.shape) for x in arrays]
        joined = np.concatenate([x.ravel().view(np.uint8) for x in arrays])
        items = ocp.args.Composite(
            arrays=ocp.args.StandardSave([joined]), about=ocp.args.JsonSave(about)
        )
        path = self._folder / str(len(history.epochs))
        with located(path):
            try:
                with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
                    checkpointer.save(path, args=items)
            except (ValueError, RuntimeError) as error:  # How TensorStore reports a full disk.
                cause = re.search(r"OS error \d+: (?:E[A-Z]+ )?([^]]+)", str(error))
                raise Error(f"cannot be written: {cause[1] if cause else error}") from error
            if jax.process_index() == 0:
                for earlier in self._saved()[:-1]:
                    _delete(earlier)

    def restore(self, tree: Tree) -> tuple[Tree, History] | None:
        """What was saved, if anything was, in the form of the tree."""
        if not (saved := self._saved()):
            return None
        import orbax.checkpoint as ocp

        def read(item: str, how: Any) -> Any:
            try:
                with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
                    return checkpointer.restore(saved[-1], ocp.args.Composite(**{item: how}))[item]
            except Exception as error:  # Orbax raises every type, the base class included.
                raise Error(f"is damaged, so delete it to start afresh ({error})") from error

        with located(saved[-1]):
            about = read("about", ocp.args.JsonRestore())
            if about.get("version") not in (1, VERSION):
                raise Error(f"has format version {about.get('version')}, which needs a newer jaxnn")
            like, structure = jax.tree.flatten(tree)
            paths = set(about["arrays"])
            present = [path in paths or not _OPTIONAL.search(path) for path in _described(tree)]
            if about["arrays"] != list(compress(_described(tree), present)):
                raise Error("is from a run with another model, optimiser or frozen layers")
            wanted = list(compress(like, present))
            if about["version"] == 1:
                stored = iter(read("arrays", ocp.args.StandardRestore(wanted)))
            else:
                (joined,) = read("arrays", ocp.args.StandardRestore())
                stored = map(_like, wanted, _parts(joined, about["types"]))
        absent = (np.False_ if x.dtype == bool else x for x in like)
        arrays = [next(stored) if is_present else x for is_present, x in zip(present, absent)]
        return jax.tree.unflatten(structure, arrays), History(**about["history"])

    def delete(self) -> None:
        """Deletes the checkpoints, and the folder if that leaves it empty."""
        with located(self._folder):
            for path in self._saved():
                _delete(path)
        with suppress(OSError):
            self._folder.rmdir()


def _is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _numbers(x: Any) -> Any:
    return jax.random.key_data(x) if _is_key(x) else x


def _like(x: Any, numbers: Any) -> Any:
    if _is_key(x):
        return jax.random.wrap_key_data(numbers, impl=jax.random.key_impl(x))
    return numbers.astype(x.dtype)


def _parts(joined: np.ndarray, types: list[Any]) -> Iterator[np.ndarray]:
    for dtype, shape in types:
        yield (part := np.ndarray(shape, dtype, joined))
        joined = joined[part.nbytes :]


def _delete(epoch: Path) -> None:
    for path in (epoch / name for name in _ENTRIES):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    with suppress(OSError):  # Someone has put a file there.
        epoch.rmdir()


def _described(tree: Any) -> list[str]:
    def name(key: Any) -> str:
        return str(next(getattr(key, a) for a in ("key", "name", "idx") if hasattr(key, a)))

    return [f"{'/'.join(map(name, path))} {x.shape}" for path, x in jax.tree.leaves_with_path(tree)]
