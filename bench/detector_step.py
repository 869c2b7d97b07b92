"""A step of fine-tuning YOLOv8n on BCCD beside Ultralytics' own, on the same augmented batch.

No layer is frozen. Ultralytics' net has random weights, and the BatchNorm layers that an exported
file has lost. Peak memory is that of a fresh process, compiling included. Linux only.

Usage: JAX_NUM_CPU_DEVICES=CORES python bench/detector_step.py
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from harness import corpus, in_fresh_process, megabytes, tabulate
from training import fit

import jaxnn
from jaxnn.tasks import Predictor, describe
from jaxnn.tasks.finetuning import Plan, Settings, plan_for
from jaxnn.tasks.finetuning.batches import Batches

SIZE, BATCH = 320, 8


def prepared() -> tuple[Plan, Any]:
    net = jaxnn.load(corpus() / "applications" / "yolov8n_int8.param").dequantized()
    predictor = Predictor(describe(net, norm=1 / 255), size=(SIZE, SIZE))
    plan = plan_for(predictor, corpus() / "bccd", Settings())
    return plan, next(iter(Batches(plan.training.examples, plan.sampler, BATCH, (0,))))


def in_ultralytics(plan: Plan, batch: Any) -> Callable[[], None]:
    import torch  # Only the process that measures PyTorch should hold it.
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    model: Any = DetectionModel("yolov8n.yaml", nc=len(plan.training.names), verbose=False)
    model = model.to(memory_format=torch.channels_last).train()
    model.args = get_cfg()
    optimizer = torch.optim.Adam(model.parameters(), 1e-6, fused=True)
    pixels, (corners, classes) = batch
    photo, box = np.nonzero(classes >= 0)
    low, high = np.split(corners[photo, box], 2, 1)
    size = pixels.shape[2:0:-1]
    targets = {
        "batch_idx": photo,
        "cls": classes[photo, box, None],
        "bboxes": np.hstack([(low + high) / 2 / size, (high - low) / size]),
    }
    tensors = {key: torch.tensor(x, dtype=torch.float32) for key, x in targets.items()}

    def step() -> None:
        optimizer.zero_grad()
        photos = torch.tensor(pixels).permute(0, 3, 1, 2) / 255
        model({"img": photos, **tensors})[0].sum().backward()
        optimizer.step()

    return step


def peak(contender: str) -> float:
    plan, batch = prepared()
    before = megabytes("VmRSS")
    if contender == "jaxnn":
        fit(plan.trained, plan.loss, batch, lambda: None)
    else:
        step = in_ultralytics(plan, batch)
        step()
        step()
    return megabytes("VmHWM") - before


def compare(_: str) -> dict[str, float]:
    peaks = {f"{x}, MB": in_fresh_process(peak, x) for x in ("jaxnn", "Ultralytics")}
    plan, batch = prepared()
    a, b = fit(plan.trained, plan.loss, batch, in_ultralytics(plan, batch))
    return {
        "jaxnn, ms": a * 1e3 / BATCH,
        "Ultralytics, ms": b * 1e3 / BATCH,
        "ratio": a / b,
    } | peaks


if __name__ == "__main__":
    tabulate(["yolov8n"], compare)
