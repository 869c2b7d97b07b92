"""Whole commands beside importing JAX, and the time to a first result, in fresh processes."""

import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np
from harness import COMMAND, corpus, in_fresh_process, machine, with_random_weights
from PIL import Image

import jaxnn
from jaxnn.cli import main

BLOCKS = 15, 150
ROUNDS = 3
RUNS = (
    "ncnn/squeezenet_v1_1/model.param images/cat.jpg --mean=104,117,123 --bgr",
    "ncnn/yolo_fastest_1_1/model.param images/traffic.jpg --norm=1/255",
    "tflite/mobilenet_v1_025_uint8.tflite images/cat.jpg",
    "tflite/ssd_mobilenet_v1_uint8.tflite images/traffic.jpg",
    "onnx/ppocr_cls.onnx images/page.png --size=192x48 --mean=127.5 --norm=1/127.5",
    "onnx/yolox_nano.onnx images/traffic.jpg",
)


def help_and_mistakes() -> float:
    """The slowest of the answers that need no model, over `import jax`."""
    lines = "--help", "quantize --help", "run model.param", "run a b --top=0", "run a b"
    with TemporaryDirectory() as folder:
        return max(_ratios("import jax", {line: line.split() for line in lines}, folder))


def second_run() -> float:
    """`jaxnn run` on one photo once it has run before, over `import jax, flax.nnx`.

    It is the geometric mean of a classifier and a detector of each format.
    """
    with TemporaryDirectory() as folder:
        commands = {line: ["run", *line.split(), "--json", "-o", folder] for line in RUNS}
        return statistics.geometric_mean(_ratios("import jax, flax.nnx", commands, folder))


def _ratios(peer: str, commands: dict[str, list[str]], folder: str) -> list[float]:
    """By each one's best round. A first round fills the caches, and gives the expected output."""
    environment = os.environ | {"XDG_CACHE_HOME": folder, "PYTHONDONTWRITEBYTECODE": ""}
    environment["PYTHONPATH"] = str(Path(jaxnn.__file__).parents[1])
    contenders = {peer: [sys.executable, "-c", peer]}
    contenders |= {name: [*COMMAND, *arguments] for name, arguments in commands.items()}
    seconds, outputs = defaultdict[str, list[float]](list), dict[str, bytes]()
    for name, line in [*contenders.items()] * (1 + ROUNDS):
        start = time.perf_counter()
        done = subprocess.run(line, cwd=corpus(), env=environment, capture_output=True)
        seconds[name].append(time.perf_counter() - start)
        has_failed = done.returncode and name in RUNS
        if has_failed or outputs.setdefault(name, done.stdout) != done.stdout:
            raise SystemExit(f"{name} failed, or gave another answer: {done.stderr.decode()}")
    best = {name: min(each[1:]) for name, each in seconds.items()}
    print(f"{'first, s':>8}{'again, s':>10}{'ratio':>7}")
    for name, each in best.items():
        print(f"{seconds[name][0]:8.2f}{each:10.2f}{each / best[peer]:7.2f}  {name}")
    return [best[name] / best[peer] for name in commands]


def in_python(path: Path) -> None:
    net = jaxnn.load(path)
    jax.block_until_ready(net.compile()(np.ones(net.input_shapes[0] or (), np.float32)))


def as_a_command(path: Path) -> None:
    command("run", path, corpus() / "images" / "traffic.jpg", "--norm", "1")


def command(*arguments: object) -> None:
    sys.argv = ["jaxnn", *map(str, arguments)]
    with suppress(SystemExit), Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
        main()


def on_many_sizes(folder: Path) -> None:
    model = corpus() / "ncnn" / "ppocrv5_mobile_det"
    command("run", model, folder, "--size", "photo", "--norm", "1/255", "-o", folder.parent / "out")


def write_sizes(folder: Path) -> Path:
    folder.mkdir()
    for index in range(20):
        size = 256 + 32 * (index % 5), 256 + 32 * (index // 5)
        Image.open(corpus() / "images" / "page.png").resize(size).save(folder / f"{index}.png")
    return folder


def deep(path: Path, blocks: int) -> Path:
    """A chain of MobileNet's residual blocks, of five layers each."""
    rows = ["7767517", f"{5 * blocks + 1} {6 * blocks + 1}", "Input in 0 1 x0 0=28 1=28 2=32"]
    for i in range(blocks):
        rows += [
            f"Split s{i} 1 2 x{i} a{i} b{i}",
            f"Convolution e{i} 1 1 a{i} e{i} 0=192 1=1 5=1 6=6144 9=1",
            f"ConvolutionDepthWise d{i} 1 1 e{i} d{i} 0=192 1=3 4=1 5=1 6=1728 7=192 9=1",
            f"Convolution p{i} 1 1 d{i} p{i} 0=32 1=1 5=1 6=6144",
            f"BinaryOp r{i} 2 1 p{i} b{i} x{i + 1}",
        ]
    path.write_text("\n".join(rows))
    jaxnn.save(jaxnn.load(path, seed=0), path)
    return path


def timed(job: Callable[[Path], None], path: Path) -> float:
    start = time.perf_counter()
    job(path)
    return time.perf_counter() - start


if __name__ == "__main__":
    print(machine())
    print(f"help and mistakes: {help_and_mistakes():.2f}\na second run: {second_run():.2f}")
    with TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        model = with_random_weights("mobilenet_v2", folder)
        jobs = {
            "mobilenet_v2, compile()": (in_python, model),
            "mobilenet_v2, jaxnn run": (as_a_command, model),
            "20 sizes, jaxnn run": (on_many_sizes, write_sizes(Path(folder, "sizes"))),
            **{f"{5 * n} layers": (in_python, deep(Path(folder, f"{n}.param"), n)) for n in BLOCKS},
        }
        for label, job in jobs.items():
            print(f"{label:32}{in_fresh_process(timed, *job):6.2f} s", flush=True)
