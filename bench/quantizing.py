"""The time of `jaxnn quantize` on YOLOv5n, from start to end, beside that at an earlier release.

Usage: python bench/quantizing.py

Both start without a cache of compiled programs, and calibrate on the corpus's 6 pictures and its 18
photos of nuts. Both files then run in LiteRT on 40 other crops of those. The error is the root mean
square as a fraction of the float model's deviation, for the boxes and for the scores apart.
"""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import COMMAND, corpus, machine, runtime_function

import jaxnn

RELEASE, ROOT = "90edd8c", Path(__file__).parent.parent
MODEL = corpus() / "applications" / "yolov5n_f16.tflite"
FOLDERS = corpus() / "images", corpus() / "nuts" / "images"
CROPS, SIZE, NOISE = 40, (640, 640), 1.05


def _seconds(source: Path, output: Path) -> float:
    cache = str(output.with_suffix(".cache"))
    settings = {"PYTHONPATH": str(source), "XDG_CACHE_HOME": cache}
    command = *COMMAND, "quantize", MODEL, *FOLDERS, "-o", output, "--norm", "1/255"
    start = time.perf_counter()
    subprocess.run(command, cwd=source, env=os.environ | settings, check=True)
    return time.perf_counter() - start


def errors(*paths: Path) -> np.ndarray:
    """For each file, those of its boxes and of its scores."""
    photos = [jaxnn.image.load(path) for each in FOLDERS for path in jaxnn.image.files_in(each)]
    rng, runs = np.random.default_rng(0), list(map(runtime_function, (MODEL, *paths)))
    sums = np.zeros((len(paths), 2))
    for index in range(CROPS):
        photo = photos[index % len(photos)][:, ::-1]
        size = (np.array(photo.shape[:2]) * rng.uniform(0.6, 1)).astype(int)
        crop = jaxnn.image.resize(photo[: size[0], -size[1] :], SIZE)
        x = np.asarray(crop, np.float32)[None] / 255
        expected, *results = (np.split(run(x)[0], [4], -1) for run in runs)
        sums += np.array(
            [[np.mean((y - e) ** 2) / e.var() for y, e in zip(ys, expected)] for ys in results]
        )
    return np.sqrt(sums / CROPS)


def quantize_command() -> float:
    """Its time as a share of that at the release. It counts only if the error is no larger."""
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.check_output(["git", "archive", RELEASE, "jaxnn"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
        paths = Path(scratch, "ours.tflite"), Path(scratch, "old.tflite")
        seconds = list(map(_seconds, (ROOT, Path(scratch)), paths))
        found = errors(*paths)
    for label, taken, (boxes, scores) in zip(("now", RELEASE), seconds, found):
        print(f"{label:8} {taken:6.1f} s; error of boxes {boxes:.2%}, of scores {scores:.2%}")
    if found[0].mean() > NOISE * found[1].mean():
        raise SystemExit("The model has become worse.")
    return seconds[0] / seconds[1]


if __name__ == "__main__":
    print(f"{machine()}\nratio {quantize_command():.2f}")
