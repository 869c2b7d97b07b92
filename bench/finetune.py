"""`jaxnn finetune` with its defaults: SqueezeNet on Fashion-MNIST, measured in ncnn. Linux only.

Usage: python bench/finetune.py [IMAGES [OPTION...]]
"""

import sys
import tempfile
from pathlib import Path

import fashion
from harness import corpus, timed_command

SIZE = 112

if __name__ == "__main__":
    count, *options = sys.argv[1:] or ["5000"]
    model = corpus() / "ncnn" / "squeezenet_v1_1"
    with tempfile.TemporaryDirectory() as scratch:
        data = fashion.write_folders(Path(scratch, "data"), int(count))
        options = ["--size", str(SIZE), "--norm", "1", *options]
        timed_command("finetune", model, data, "-o", tuned := Path(scratch, "a.param"), *options)
        print(f"{count} images: test accuracy {fashion.accuracy_in_ncnn(tuned, SIZE):.2%}")
