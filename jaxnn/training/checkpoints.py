"""Orbax checkpoints of a training run."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import jax

from jaxnn.errors import Error, located
from jaxnn.training import devices
from jaxnn.training.history import History

Tree = TypeVar("Tree")

VERSION = 1
"""Version 1 has `arrays`, a list, and `about`: the version, each array's path, and the history.

A list, since Orbax would take layer names for numbers or for file names.
"""


class Checkpoints:
    """The last finished epoch of a run. Without a folder, nothing is kept."""

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self._folder = folder
        if folder is not None:
            import orbax.checkpoint as ocp  # It takes a second, so only when it is needed.

            options = ocp.CheckpointManagerOptions(
                max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
            )
            with located(folder):
                self._manager = ocp.CheckpointManager(Path(folder).resolve(), options=options)
            self._args = ocp.args

    def save(self, tree: Any, history: History) -> None:
        if self._folder is not None:
            about = {"version": VERSION, "arrays": _described(tree), "history": asdict(history)}
            items = self._args.Composite(
                arrays=self._args.StandardSave(jax.tree.leaves(tree)),
                about=self._args.JsonSave(about),
            )
            with located(self._folder):
                self._manager.save(len(history.epochs), args=items)

    def restore(self, tree: Tree, history: History) -> tuple[Tree, History]:
        """What was saved or, if nothing was, the arguments."""
        if self._folder is None or (epoch := self._manager.latest_step()) is None:
            return tree, history
        with located(self._folder):
            about = self._read(epoch, "about", self._args.JsonRestore())
            if about.get("version") != VERSION:
                raise Error(f"has format version {about.get('version')}, which needs a newer jaxnn")
            if about["arrays"] != _described(tree):
                raise Error("is from a run with another model, optimiser or frozen layers")
            like, structure = jax.tree.flatten(devices.replicated(tree))
            arrays = self._read(epoch, "arrays", self._args.StandardRestore(like))
        return jax.tree.unflatten(structure, arrays), History(**about["history"])

    def _read(self, epoch: int, item: str, how: Any) -> Any:
        try:
            return self._manager.restore(epoch, args=self._args.Composite(**{item: how}))[item]
        except Exception as error:  # Orbax raises every type, the base class included.
            raise Error(f"is damaged, so delete it to start afresh ({error})") from error


def _described(tree: Any) -> list[str]:
    def name(key: Any) -> str:
        return str(next(getattr(key, a) for a in ("key", "name", "idx") if hasattr(key, a)))

    return [f"{'/'.join(map(name, path))} {x.shape}" for path, x in jax.tree.leaves_with_path(tree)]
