"""`jaxnn finetune` with its defaults: SqueezeNet on Fashion-MNIST, measured in ncnn. Linux only.

Usage: python bench/finetune.py [IMAGES [OPTION...]]
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fashion
from harness import corpus, machine

SIZE = 112

if __name__ == "__main__":
    count, *options = sys.argv[1:] or ["5000"]
    with tempfile.TemporaryDirectory() as scratch:
        data, tuned = (
            fashion.write_folders(Path(scratch, "data"), int(count)),
            Path(scratch, "a.param"),
        )
        command = [
            sys.executable,
            "-m",
            "jaxnn",
            "finetune",
            str(corpus() / "ncnn" / "squeezenet_v1_1"),
        ]
        start = time.perf_counter()
        subprocess.run(
            [*command, data, "-o", tuned, "--size", str(SIZE), "--norm", "1", *options], check=True
        )
        seconds, peak = (
            time.perf_counter() - start,
            resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss,
        )
        accuracy = fashion.accuracy_in_ncnn(tuned, SIZE)
    print(machine())
    print(
        f"{count} images: {seconds:.0f} s, peak {peak / 1024:.0f} MB, test accuracy {accuracy:.2%}"
    )
