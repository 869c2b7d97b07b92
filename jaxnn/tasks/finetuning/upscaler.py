"""Fine-tuning an upscaler on photos alone: it learns to undo a bicubic reduction."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jax import Array
from PIL import Image

from jaxnn import image
from jaxnn.core import Graph
from jaxnn.tasks import datasets
from jaxnn.tasks.datasets.dataset import Example
from jaxnn.tasks.description import describe
from jaxnn.tasks.evaluation import upscaling
from jaxnn.tasks.finetuning.plan import Defaults, Objective, Plan, Settings
from jaxnn.tasks.prediction import Predictor
from jaxnn.tasks.preprocessing import Preprocessing
from jaxnn.tasks.readings.reading import as_image
from jaxnn.tasks.tiles import Tiling, enlarged

_DEFAULTS = Defaults(epochs=10, least_steps=300, rate=1e-3, batch_size=4)
_PATCH = 48


def plan(predictor: Predictor, data: Path, settings: Settings) -> Plan:
    how, tiling = predictor.preprocessing, upscaling(predictor)
    training, validation = datasets.for_training("image", data, settings.val, settings.seed)
    net = describe(predictor.net, task="image")
    size = how.size or tiling.tile_for((_PATCH, _PATCH))
    residual = tiling if predictor.reading().is_residual else None
    return Plan(
        net=net,
        trained=net.cut(net.outputs),
        preprocessing=how,
        training=training,
        validation=validation,
        sampler=partial(_samples, size, tiling, settings.mirror is not False),
        loss=Objective(how.normalize, partial(_loss, how, residual)),
        defaults=_DEFAULTS,
    )


def _samples(
    size: Sequence[int],
    tiling: Tiling,
    mirror: bool,
    examples: Iterable[Example],
    rng: np.random.Generator,
) -> Iterator[Any]:
    height, width = np.multiply(size, tiling.scale)
    margin = tiling.margin * tiling.scale
    for path, _ in examples:
        photo = image.load(path)
        top, left = rng.integers(
            0, np.maximum(np.subtract(photo.shape[:2], (height, width)), 0) + 1
        )
        patch = photo[top : top + height, left : left + width]
        missing = (0, height - len(patch)), (0, width - patch.shape[1]), (0, 0)
        patch = np.pad(patch, missing, "symmetric")
        patch = patch[:, ::-1] if mirror and rng.random() < 0.5 else patch
        small = Image.fromarray(patch).resize((size[1], size[0]), Image.Resampling.BICUBIC)
        yield np.asarray(small), patch[margin : height - margin, margin : width - margin]


def _loss(
    how: Preprocessing, residual: Tiling | None, graph: Graph, output: Array, sample: Any
) -> Array:
    """The mean absolute error, in shades."""
    last, (small, truth) = replace(how, channels_first=False), sample
    y = as_image(graph, output)
    if residual:
        y += enlarged(last.normalize(small), residual)
    return abs((y - last.normalize(truth)) / np.array(how.norm, np.float32)).mean()
