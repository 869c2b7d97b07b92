"""From `load` to the first result, and how compiling grows with the depth, in fresh processes."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np
from harness import corpus, in_fresh_process, machine, with_random_weights
from PIL import Image

import jaxnn
from jaxnn.cli import main

BLOCKS = 15, 150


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
    with TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        model = with_random_weights("mobilenet_v2", folder)
        jobs = {
            "mobilenet_v2, compile()": (in_python, model),
            "mobilenet_v2, jaxnn run": (as_a_command, model),
            "mobilenet_v2, jaxnn run again": (as_a_command, model),
            "20 sizes, jaxnn run": (on_many_sizes, write_sizes(Path(folder, "sizes"))),
            **{f"{5 * n} layers": (in_python, deep(Path(folder, f"{n}.param"), n)) for n in BLOCKS},
        }
        for label, job in jobs.items():
            print(f"{label:32}{in_fresh_process(timed, *job):6.2f} s", flush=True)
