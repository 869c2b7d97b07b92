"""Writes files that belong together, so that a failure leaves all the old ones."""

import errno
import os
import re
import secrets
import shutil
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from jaxnn.errors import Error

_UNSUPPORTED = errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EACCES


def check_local(path: str | os.PathLike[str]) -> None:
    """`Path` would make a folder `gs:` of `gs://bucket`. One letter is a Windows drive."""
    if re.match(r"[A-Za-z][\w+.-]+:[/\\]", os.fspath(path)):
        raise Error(
            "is a URL, but jaxnn takes only local paths: mount the bucket, or copy the files"
        )


@contextmanager
def _where_supported() -> Iterator[None]:
    """FAT, network shares and mounted buckets lack permissions or `fsync`."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def write_together(contents: Mapping[Path, Iterable[bytes]]) -> None:
    """Ctrl-C stops it while it writes. Once it has begun to replace files, it finishes first."""
    with _held_interrupts() as interruptible, ExitStack() as cleanup:
        staged = []
        for path, chunks in contents.items():
            check_local(path)
            target = Path(os.path.realpath(path))
            if target.exists() and not target.is_file():
                raise Error(f"cannot replace {path}, which is not a file")
            # Not `mkdtemp`: on Windows, a file would keep that folder's private permissions.
            (folder := target.with_name(f".jaxnn-{secrets.token_hex(8)}")).mkdir()
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            with (folder / "new").open("wb") as file:
                for chunk in chunks:
                    interruptible()
                    file.write(chunk)
                file.flush()
                with _where_supported():
                    os.fsync(file.fileno())
            if target.exists():
                with _where_supported():
                    shutil.copymode(target, folder / "new")
            staged.append((target, folder / "new", folder / "old"))
        interruptible()
        try:
            for target, new, old in staged:
                if target.exists():
                    target.replace(old)
                new.replace(target)
        except BaseException:
            postponed = cleanup.pop_all()  # If an old file cannot go back, its folder must stay.
            for target, new, old in staged:
                if old.exists():
                    old.replace(target)
                elif not new.exists():
                    target.unlink()
            postponed.close()
            raise


@contextmanager
def _held_interrupts() -> Iterator[Callable[[], None]]:
    """Holds Ctrl-C back until the end, or until the function that it gives is called."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield lambda: None  # Python raises KeyboardInterrupt only from a handler, in that thread.
        return
    held: list[Any] = []

    def release() -> None:
        if held:
            handler(*held.pop())

    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield release
    finally:
        signal.signal(signal.SIGINT, handler)
        release()
