"""Whenever a save is stopped, it leaves the old files or the new ones, and nothing else."""

import errno
import itertools
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

import jaxnn
from jaxnn.loaders.atomic import write_together

OLD, NEW = {"a.bin": b"old", "a.param": b"older"}, {"a.bin": b"new", "a.param": b"newer"}
NEED_SPACE = {"mkdir", "open", "write", "flush", "fsync", "chmod", "replace"}


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@contextmanager
def profiled(hook):
    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(None)


def outcomes(root, old, is_step, strike):
    """Strikes at the first step of a write, at the second of the next, and so on to the end."""
    for target in itertools.count():
        (folder := root / str(target)).mkdir()
        for name, data in old.items():
            (folder / name).write_bytes(data)
        files, steps = {folder / n: [data[:2], data[2:]] for n, data in NEW.items()}, []

        def hook(_, event, function, steps=steps, target=target):
            if is_step(event, function):
                steps.append(event)
                if len(steps) > target:
                    strike()

        try:
            with profiled(hook):
                write_together(files)
        except (KeyboardInterrupt, OSError):
            yield contents(folder)
        else:
            assert len(steps) <= target, "the failure went unreported"
            assert contents(folder) == NEW
            return


@pytest.mark.parametrize("old", [OLD, {}])
def test_ctrl_c_from_any_moment_on_leaves_the_old_files_or_the_new(tmp_path, monkeypatch, old):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # Hundreds of them take long.
    # A process that a shell starts in the background ignores the signal.
    signal.signal(signal.SIGINT, handler := signal.default_int_handler)
    found = list(
        outcomes(
            tmp_path,
            old,
            lambda event, _: event == "c_return",
            lambda: signal.raise_signal(signal.SIGINT),
        )
    )
    assert [files for files, _ in itertools.groupby(found)] == [old, NEW]
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("old", [OLD, {}])
def test_a_full_disk_at_any_step_leaves_the_old_files(tmp_path, old):
    def needs_space(event, function):
        # os.open only reads here, to remove a folder.
        return event == "c_call" and function.__name__ in NEED_SPACE and function is not os.open

    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    found = list(outcomes(tmp_path, old, needs_space, fail))
    assert len(found) >= 14
    assert all(files == old for files in found)


def test_an_old_file_that_cannot_be_put_back_is_not_deleted(net, model, monkeypatch):
    weights, real = model.with_suffix(".bin").read_bytes(), Path.replace

    def one_way(path, target):
        if target.parent == model.parent:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, target)

    monkeypatch.setattr(Path, "replace", one_way)
    with pytest.raises(jaxnn.Error, match=r"model\.param: No space left"):
        jaxnn.save(net.cut("conv1"), model)
    assert [path.read_bytes() for path in model.parent.glob(".jaxnn-*/old")] == [weights]


def test_another_thread_can_save(net, model):
    before = contents(model.parent)
    model.unlink()
    with ThreadPoolExecutor() as pool:
        pool.submit(jaxnn.save, net, model).result()
    assert contents(model.parent) == before


def test_a_file_system_without_permissions_or_fsync_can_be_saved_to(net, model, monkeypatch):
    def unsupported(*_, **__):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    for name in ("chmod", "fsync"):
        monkeypatch.setattr(os, name, unsupported)
    jaxnn.save(net.cut("conv1"), model)
    assert jaxnn.load(model).outputs == ("conv1",)
