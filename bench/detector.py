"""`jaxnn finetune` of a YOLO on BCCD, measured in its own runtime. Linux only.

Usage: python bench/detector.py [MODEL [OPTION...]], or with `--race` beside Ultralytics.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from harness import COMMAND, agreement, corpus, machine, timed_command

import jaxnn
from jaxnn.cli.process import cores
from jaxnn.data import datasets
from jaxnn.net import unpack
from jaxnn.tasks import metrics

MODEL, SIZE, EPOCHS = "yolov8n_int8.param", 320, 10
_FLOAT = "--float", "--norm", "1/255"
_MOST_GAP = 0.015
"""Of mAP50, between two runs that count as equal."""


def _prepare_peer(folder: Path) -> None:
    import ultralytics_peer  # Only this race needs Ultralytics.

    net = jaxnn.load(corpus() / "applications" / MODEL).dequantized()
    splits = {x: datasets.boxes(corpus() / "bccd", x) for x in ("train", "val")}
    photos = (jaxnn.image.load(path) for path, _ in splits["train"].thinned(32).examples)
    fitted = (jaxnn.image.letterbox(x, (SIZE, SIZE))[0] for x in photos)
    xs = np.stack([jaxnn.image.normalize(x, norm=1 / 255) for x in fitted])
    graph, weights = unpack(net)
    layers = [weights[node.name] for node in graph.nodes if node.name in weights]
    logits = ultralytics_peer.prepare(folder, layers, xs, splits)
    agreement(jax.vmap(net)(xs[:1])[..., -logits.shape[-1] :], logits[:1])


def _score_of_peer(folder: Path) -> float:
    """Its mAP50 as COCO and jaxnn define it. Ultralytics' own measure interpolates otherwise."""
    import ultralytics_peer

    dataset = datasets.boxes(corpus() / "bccd", "val")
    paths, truths = zip(*dataset.examples)
    total = metrics.AveragePrecision(len(dataset.names), 100)
    for rows, truth in zip(ultralytics_peer.detections(folder, paths), truths):
        table = metrics.overlaps(rows[:, :4], truth.corners, truth.crowds)
        similarity = metrics.Similarity(table, truth.crowds, truth.crowds)
        total.add(rows[:, 5].astype(int), rows[:, 4], truth.classes, similarity)
    return float(np.mean([levels[0] for levels in total.by_class().values()]))


def _timed(*command: Any, **environment: Any) -> tuple[float, str]:
    """Its seconds, and what it prints."""
    start = time.perf_counter()
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    output = subprocess.check_output(list(map(str, command)), env=variables, text=True)
    return time.perf_counter() - start, output


def finetuning() -> float:
    """The whole command's time, with nothing compiled beforehand, over that of Ultralytics."""
    model, data = corpus() / "applications" / MODEL, corpus() / "bccd"
    with tempfile.TemporaryDirectory() as scratch:
        _prepare_peer(Path(scratch))
        script = Path(__file__).with_name("ultralytics_peer.py")
        settings = {"OMP_NUM_THREADS": cores(), "YOLO_CONFIG_DIR": scratch}
        theirs, _ = _timed(sys.executable, script, scratch, SIZE, EPOCHS, **settings)
        tuned = Path(scratch, MODEL)
        options = "-o", tuned, "--size", SIZE, "--epochs", EPOCHS, *_FLOAT
        ours, _ = _timed(*COMMAND, "finetune", model, data, *options, XDG_CACHE_HOME=scratch)
        (report,) = json.loads(_timed(*COMMAND, "eval", tuned, data, "--runtime", "--json")[1])
        found, wanted = report["map50"], _score_of_peer(Path(scratch))
    print(f"{machine()}\njaxnn: {ours:.0f} s, mAP50 {found:.3f}")
    print(f"Ultralytics: {theirs:.0f} s, mAP50 {wanted:.3f}")
    if found < wanted - _MOST_GAP:
        raise SystemExit("jaxnn's model is the worse one, so the times do not compare.")
    return ours / theirs


if __name__ == "__main__":
    if sys.argv[1:] == ["--race"]:
        print(f"ratio {finetuning():.2f}")
        sys.exit()
    name, *options = sys.argv[1:] or [MODEL, "--size", str(SIZE), "--epochs", "20"]
    model, data = corpus() / "applications" / name, corpus() / "bccd"
    with tempfile.TemporaryDirectory() as scratch:
        timed_command(
            "finetune", model, data, "-o", tuned := Path(scratch, name), *options, *_FLOAT
        )
        subprocess.run([*COMMAND, "eval", tuned, data, "--runtime"], check=True)
