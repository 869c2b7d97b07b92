import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache
from PIL import Image

import jaxnn
from jaxnn.cli.demo import FILES
from jaxnn.core import disk_cache
from jaxnn.core.execution import declared_feeds, execute
from jaxnn.layers import cpu
from jaxnn.net import unpack

X = np.arange(5000, dtype=np.float32)


@pytest.fixture
def folder(tmp_path):
    with disk_cache.in_folder(tmp_path / "traces", 2**20):
        yield tmp_path / "traces"


@pytest.fixture
def setting():
    before = dict(jax.config.values)
    yield jax.config.update
    for name, value in before.items():
        if jax.config.values[name] != value:
            jax.config.update(name, value)
    compilation_cache.reset_cache()


def adding(constant, traces):
    def add(x):
        traces.append(x)
        return x + constant

    return disk_cache.compiled(add, [X], {}, constant)(X)


def test_a_program_is_traced_once_for_each_key(folder):
    traces = []
    for _ in range(2):
        np.testing.assert_array_equal(adding(X, traces), 2 * X)
    assert len(traces) == 1
    other = np.where(X == 2500, 0, X)
    np.testing.assert_array_equal(adding(other, traces), X + other)


@pytest.mark.parametrize("suffix", [".param", ".tflite", ".onnx"])
def test_no_layer_reads_what_the_key_leaves_out(net, tmp_path, suffix):
    jaxnn.save(net, path := tmp_path / f"saved{suffix}")
    graph, weights = unpack(jaxnn.load(path))
    unreadable = replace(graph, source=None, metadata=None)
    jax.eval_shape(
        partial(execute, unreadable, names=graph.outputs), weights, declared_feeds(graph)
    )


def test_the_key_has_the_code_the_settings_and_the_flags(folder, setting, monkeypatch):
    def count():
        disk_cache.cached(int)
        return len(list(folder.iterdir()))

    assert count() == count() == 1
    with cpu.disabled():
        assert count() == 2
    setting("jax_default_matmul_precision", "bfloat16")
    assert count() == 3
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    assert count() == 4
    monkeypatch.setattr(jax, "__version__", "9")
    assert count() == 5
    monkeypatch.setattr(disk_cache, "_source", lambda: "edited")
    assert count() == 6


@pytest.mark.parametrize(
    "damage", [lambda *_: b"", lambda a, _: a[:-9], lambda a, _: a[:-1] + b"?", lambda _, b: b]
)
def test_a_damaged_entry_is_made_again(folder, damage):
    adding(1.0, []), adding(2.0, [])
    paths = sorted(folder.iterdir(), key=lambda path: path.stat().st_size)
    contents = [path.read_bytes() for path in paths]
    for index, path in enumerate(paths):
        path.write_bytes(damage(contents[index], contents[index ^ 1]))
    traces = []
    for constant in 1.0, 2.0, 1.0, 2.0:
        np.testing.assert_array_equal(adding(constant, traces), X + constant)
    assert len(traces) == 2


def test_nothing_is_kept_under_a_key_that_holds_code(folder):
    assert disk_cache.cached(int, lambda: 0) == 0
    assert not folder.exists()


def test_a_folder_that_cannot_be_written_does_no_harm(folder):
    folder.write_text("a file")
    np.testing.assert_array_equal(adding(1.0, []), X + 1)


def test_the_entries_that_were_used_last_stay(folder):
    def size(key, count):
        time.sleep(0.02)  # The clock of files is coarse.
        return len(disk_cache.cached(lambda: bytes(count), key))

    for key in "abcade":
        size(key, 300_000)
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 2**20
    assert [key for key in "abcde" if size(key, 0)] == ["a", "d", "e"]


def test_a_program_that_jax_has_cached_as_well_still_runs(folder, setting, tmp_path):
    setting("jax_enable_compilation_cache", True)
    setting("jax_compilation_cache_dir", str(tmp_path / "jax"))
    setting("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()
    adding(1.0, [])
    shutil.rmtree(folder)
    for _ in range(2):
        np.testing.assert_array_equal(adding(1.0, []), X + 1)


def test_a_second_run_sees_every_change(jaxnn_command, model, tmp_path, setting, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    Image.fromarray(np.uint8(X[:192].reshape(8, 8, 3))).save("photo.png")

    def answer(*options):
        outputs = set()
        for is_kept in True, True, False:
            setting("jax_enable_compilation_cache", is_kept)
            outputs.add(jaxnn_command("run", model, "photo.png", "--json", *options).out)
        (only,) = outputs
        return only

    answers = [answer("--norm=0.01"), answer("--norm=0.02")]
    jaxnn.save(jaxnn.load(model, seed=1), model)
    answers.append(answer("--norm=0.01"))
    model.write_text(re.sub("(?m)^ReLU.*", r"\g<0> 0=0.5", model.read_text()))
    answers.append(answer("--norm=0.01"))
    assert len(set(answers)) == 4
    assert list(tmp_path.glob("jaxnn/traces/*"))


def test_a_second_run_traces_nothing_and_imports_only_what_it_needs(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "1")
    program = """
import atexit, sys, jaxnn.cli
needless = "jaxnn.ops.tflite jaxnn.ops.onnx joblib onnx orbax scipy.linalg scipy.special".split()
atexit.register(lambda: print("imported:", *sys.modules.keys() & needless))
jaxnn.cli.main()"""
    Image.new("L", (12, 12)).save(photo := tmp_path / "photo.png")
    command = [sys.executable, "-c", program, "run", FILES / "digits.param", photo, "--norm=1"]

    def entries():
        assert subprocess.check_output(command, text=True).endswith("imported:\n")
        return set(tmp_path.glob("jaxnn/traces/*"))

    assert entries() == entries() != set()
