"""Writes files that belong together, so that a failure leaves all the old ones."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from jaxnn.errors import Error


def write_together(contents: Mapping[Path, Iterable[bytes]]) -> None:
    with ExitStack() as cleanup:
        staged = []
        for path, chunks in contents.items():
            target = path.resolve()
            if target.exists() and not target.is_file():
                raise Error(f"cannot replace {path}, which is not a file")
            scratch = tempfile.TemporaryDirectory(prefix=".jaxnn-", dir=target.parent)
            folder = Path(cleanup.enter_context(scratch))
            with (folder / "new").open("wb") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, folder / "new")
            staged.append((target, folder / "new", folder / "old"))
        try:
            for target, new, old in staged:
                if target.exists():
                    target.replace(old)
                new.replace(target)
        except BaseException:
            for target, new, old in staged:
                if old.exists():
                    old.replace(target)
                elif not new.exists():
                    target.unlink()
            raise
