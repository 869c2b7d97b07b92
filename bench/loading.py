"""The time and the added peak memory of loading resnet50, in a fresh process. Linux only."""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
from harness import machine, with_random_weights

import jaxnn


def megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def measure(path: Path) -> None:
    before, start = megabytes("VmRSS"), time.perf_counter()
    jax.block_until_ready(jaxnn.load(path))
    seconds, added = time.perf_counter() - start, megabytes("VmHWM") - before
    size = path.with_suffix(".bin").stat().st_size / 1e6
    print(f"{size:.0f} MB in {seconds:.2f} s, with {added:.0f} MB more ({added / size:.2f}x)")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(Path(sys.argv[1]))
    else:
        print(machine(), flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            model = with_random_weights("resnet50", scratch)
            subprocess.run([sys.executable, __file__, model], check=True)
