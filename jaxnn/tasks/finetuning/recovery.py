"""Winning back what pruning costs, with the labels if they serve and otherwise without."""

from pathlib import Path
from typing import Any

from jaxnn.errors import Error, note
from jaxnn.net import Net
from jaxnn.tasks.finetuning import teachers_plan
from jaxnn.tasks.finetuning.plan import Plan, Settings, digest
from jaxnn.tasks.prediction import Predictor
from jaxnn.tasks.samples import Augmented, Samples
from jaxnn.training import distillation


def labelled_plan(teacher: Predictor, data: Path, settings: Settings) -> Plan | None:
    """For the task's own loss, if jaxnn has that and the dataset has the model's classes."""
    try:
        return teachers_plan(teacher, data, settings)
    except Error as error:
        note(f"the labels are not trained on: {error}")
        return None


def distilled(net: Net, teacher: Net, samples: Samples, settings: Settings, folder: Path) -> Net:
    size = settings.batch_size or distillation.BATCH_SIZE
    steps = settings.epochs * -(-len(samples) // size) if settings.epochs else distillation.STEPS
    options: Any = {"steps": steps, "batch_size": size, "seed": settings.seed}
    options["rate"] = settings.rate or (None if net.graph.is_rounded else distillation.RATE)
    mirror = settings.mirror is not False  # The teacher sees the same mirrored photo.
    pool = Augmented(samples.paths, samples.preprocessing, samples.reading, mirror)
    note(f"distilling from the original on {len(pool)} samples, for {steps} steps")
    run = folder / digest(repr((options, pool)), net)
    return distillation.distill(net, teacher, pool, **options, checkpoints=run)
