"""`jaxnn finetune` of a YOLO on BCCD, measured in its own runtime. Linux only.

Usage: python bench/detector.py [MODEL [OPTION...]]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from harness import COMMAND, corpus, timed_command

if __name__ == "__main__":
    name, *options = sys.argv[1:] or ["yolov8n_int8.param", "--size", "320", "--epochs", "20"]
    model, data = corpus() / "applications" / name, corpus() / "bccd"
    with tempfile.TemporaryDirectory() as scratch:
        options += ["--float", "--norm", "1/255"]
        timed_command("finetune", model, data, "-o", tuned := Path(scratch, name), *options)
        subprocess.run([*COMMAND, "eval", tuned, data, "--runtime"], check=True)
