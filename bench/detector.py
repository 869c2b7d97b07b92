"""`jaxnn finetune` of a YOLO on BCCD, measured in its own runtime. Linux only.

Usage: python bench/detector.py [MODEL [OPTION...]]
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import corpus, machine

COMMAND = sys.executable, "-m", "jaxnn"

if __name__ == "__main__":
    name, *options = sys.argv[1:] or ["yolov8n_int8.param", "--size", "320", "--epochs", "20"]
    model, data = corpus() / "applications" / name, corpus() / "bccd"
    with tempfile.TemporaryDirectory() as scratch:
        tuned, start = Path(scratch, name), time.perf_counter()
        options += ["--float", "--norm", "1/255"]
        subprocess.run([*COMMAND, "finetune", model, data, "-o", tuned, *options], check=True)
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        print(f"{machine()}\n{seconds:.0f} s, peak {peak / 1024:.0f} MB")
        subprocess.run([*COMMAND, "eval", tuned, data, "--runtime"], check=True)
