"""Ultralytics' own trainer on a CPU, from the weights of a YOLOv8n for ncnn.

Usage: python bench/ultralytics_peer.py FOLDER SIZE EPOCHS, once `prepare` has filled the folder.
"""

import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")

from ultralytics import YOLO
from ultralytics.nn.modules import Conv
from ultralytics.nn.tasks import DetectionModel

_STEM = 3
"""The modules before a stride of 8, which jaxnn freezes too."""


def prepare(
    folder: Path, layers: Sequence[Mapping[str, Any]], xs: np.ndarray, splits: Mapping[str, Any]
) -> np.ndarray:
    """Writes the model and the datasets. Gives the model's logits of classes for the inputs."""
    for split, dataset in splits.items():
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for path, truth in dataset.examples:
            (folder / "images" / split / path.name).write_bytes(path.read_bytes())
            low, high = np.split(truth.corners, 2, 1)
            rows = np.column_stack([truth.classes, (low + high) / 2, high - low])
            np.savetxt(folder / "labels" / split / f"{path.stem}.txt", rows, "%g")
    names = splits["train"].names
    (folder / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {names}")

    model: Any = DetectionModel("yolov8n.yaml", verbose=False).eval()
    head = model.model[-1]
    modules: list[Any] = []
    hooks = [
        each.register_forward_hook(lambda module, *_: modules.append(module))
        for each in model.model[:-1].modules()
        if isinstance(each, Conv)
    ]
    with torch.no_grad():
        model(torch.tensor(xs[:1]))
        modules += [x for boxes, classes in zip(head.cv2, head.cv3) for x in (*boxes, *classes)]
        for module, own in zip(modules, layers, strict=True):
            kernel, bias = (torch.tensor(np.asarray(own[key])) for key in ("weight", "bias"))
            kernel = kernel.permute(3, 2, 0, 1)
            if isinstance(module, Conv):
                sizes = kernel.flatten(1).norm(dim=1).clamp(min=1e-6) * 3**0.5  # As if it were new.
                module.conv.weight.copy_(kernel / sizes[:, None, None, None])
                hooks.append(module.bn.register_forward_pre_hook(partial(_unfold, sizes, bias)))
            else:
                module.load_state_dict({"weight": kernel, "bias": bias})
        logits = model(torch.tensor(xs))[1]["scores"]
    for hook in hooks:
        hook.remove()
    torch.save({"model": model, "train_args": {"task": "detect"}}, folder / "start.pt")
    return logits.mT.numpy()


def _unfold(sizes: Any, bias: Any, norm: Any, inputs: Sequence[Any]) -> None:
    """Gives a BatchNorm the statistics of a batch, and the results of the layer it was part of."""
    norm.running_var, norm.running_mean = torch.var_mean(inputs[0], (0, 2, 3))
    norm.weight.copy_(sizes * (norm.running_var + norm.eps).sqrt())
    norm.bias.copy_(bias + sizes * norm.running_mean)


def _at_its_fastest(trainer: Any) -> None:
    """By itself it leaves a core idle, and has channels last only on a GPU."""
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    trainer.model.to(memory_format=torch.channels_last)


def train(folder: Path, size: int, epochs: int) -> None:
    model = YOLO(folder / "start.pt")
    model.add_callback("on_train_start", _at_its_fastest)
    quick = {"val": False, "plots": False, "amp": False, "deterministic": False, "cache": "ram"}
    model.train(
        data=folder / "data.yaml",
        project=folder,
        device="cpu",
        imgsz=size,
        epochs=epochs,
        close_mosaic=epochs // 2,
        batch=8,
        nbs=8,
        freeze=_STEM,
        **quick,
    )


def detections(folder: Path, paths: Sequence[Path]) -> Iterator[np.ndarray]:
    """The saved model's, for each photo: rows of corners as fractions, a score and a class."""
    model = YOLO(folder / "train" / "weights" / "best.pt")
    model.val(data=folder / "data.yaml", project=folder, save_json=True, plots=False)
    found = json.loads((folder / "val" / "predictions.json").read_bytes())
    for path in paths:
        own = (x for x in found if x["file_name"] == path.name)
        rows = np.reshape([[*x["bbox"], x["score"], x["category_id"] - 1] for x in own], (-1, 6))
        rows[:, 2:4] += rows[:, :2]
        with Image.open(path) as photo:
            rows[:, :4] /= photo.size * 2
        yield rows


if __name__ == "__main__":
    train(Path(sys.argv[1]), *map(int, sys.argv[2:]))
