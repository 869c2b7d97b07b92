import gc
import os
import re
import sys
import warnings
from types import SimpleNamespace

import jax
import pytest
from hypothesis import settings

import jaxnn
from jaxnn.cli import main, notices, process
from tests.oracle import write_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "0"  # Child processes leave no cache behind.

# The older code generator compiles a third faster. Newer versions of JAX have only the users' one.
if jax.__version_info__ < (0, 11) and "JAXNN_ALL_CASES" not in os.environ:
    # Each core has a process of tests already, so compiling in parallel would only add work.
    flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", flags)
jax.config.update("jax_traceback_in_locations_limit", 0)  # Lowering would copy pytest's deep stack.
gc.set_threshold(100_000)  # Tracing makes many objects, and few of them are in cycles.

CLASSIFIER = [
    "Input data 0 1 data 0=8 1=8 2=3",
    "Convolution conv1 1 1 data conv1 0=4 1=3 4=1 5=1 6=108",
    "BatchNorm norm 1 1 conv1 norm 0=4 1=1e-5",
    "ReLU relu 1 1 norm relu",
    "Split split 1 2 relu left right",
    "ConvolutionDepthWise fire/dw 1 1 left dw 0=4 1=3 4=1 6=36 7=4",
    "BinaryOp add 2 1 dw right sum",
    "Pooling pool 1 1 sum pool 0=1 4=1",
    "InnerProduct 123 1 1 pool logits 0=5 1=1 2=20",
    "Softmax prob 1 1 logits prob",
]


@pytest.fixture(autouse=True, scope="module")
def _released_programs():
    yield
    jax.clear_caches()


@pytest.fixture
def _quick_compiles(monkeypatch):
    """Skips LLVM's optimisation, which is much of the time of a test that runs little."""
    if not os.environ.get("JAXNN_ALL_CASES"):
        monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
        jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def model(tmp_path):
    """The `.param` of a small classifier, with its weights beside it."""
    path = write_model(tmp_path, *CLASSIFIER)
    jaxnn.save(jaxnn.load(path, seed=0), path)
    return path


@pytest.fixture
def net(model):
    return jaxnn.load(model)


@pytest.fixture
def jaxnn_command(monkeypatch, capsys, tmp_path):
    """Runs the command line in this process, from a temporary folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(process, "keep_compiled_programs", lambda: None)
    monkeypatch.setattr(notices, "PATIENCE_SECONDS", 600)  # A busy machine must not add a line.
    jax.devices()  # Once JAX runs, a command leaves the number of devices alone.
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["jaxnn", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        err = re.sub(r"^loading .*\n", "", err)  # Tests look at what follows that.
        status = stop.value.code
        message = status if isinstance(status, str) else ""
        return SimpleNamespace(failed=bool(status), out=out, err=err + message)

    return run
