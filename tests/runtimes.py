"""Older releases of ncnn, and ncnn on ARM, from the folder that `.ci/runtimes` fills."""

import os
import pickle
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

FOLDER = Path(os.environ["JAXNN_RUNTIMES"]) if os.environ.get("JAXNN_RUNTIMES") else None
needs_runtimes = pytest.mark.skipif(
    FOLDER is None, reason="JAXNN_RUNTIMES does not name a folder that `.ci/runtimes` has filled"
)
NEWEST = "20261020"
RUNTIMES = [*sorted(each.name for each in (FOLDER.glob("*20??????") if FOLDER else ())), NEWEST]
"""Each is a release, after `arm` if it runs there."""
NOT_LOADED = "not loaded"
_FLOAT32 = dict.fromkeys(["use_fp16_storage", "use_fp16_packed", "use_winograd_convolution"], False)


def is_arm(runtime):
    return runtime.startswith("arm")


@cache
def _process(runtime):
    """It ends with this one, which closes its input."""
    command, paths = [sys.executable], [] if runtime == NEWEST else [FOLDER / runtime]
    if is_arm(runtime):
        root = FOLDER / "aarch64"
        emulator = [root / "usr/bin/qemu-aarch64-static", "-cpu", "cortex-a76", "-L", root]
        command, paths = [*emulator, root / "usr/bin/python3.11"], [*paths, root / "site"]
    return subprocess.Popen(
        [*command, "-P", Path(__file__).with_name("other_ncnn.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "OPENBLAS_NUM_THREADS": "1"},
    )


def run_in(runtime, path, feeds, names, **options):
    """The named blobs, or the step that failed. ARM has its default options, and so fp16."""
    options = {"num_threads": 1} | ({} if is_arm(runtime) else _FLOAT32) | options
    feeds = {name: (x.tobytes(), x.dtype.name, x.shape) for name, x in feeds.items()}
    process = _process(runtime)
    pickle.dump((str(path), feeds, list(names), options), process.stdin)
    process.stdin.flush()
    results = pickle.load(process.stdout)
    return results if isinstance(results, str) else [np.float32(each) for each in results]
