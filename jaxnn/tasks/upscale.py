"""Models that give a picture. An upscaler is measured and trained on undoing a reduction."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jax import Array
from PIL import Image, ImageFilter

from jaxnn import image
from jaxnn.core import Graph
from jaxnn.data import datasets
from jaxnn.data.datasets.dataset import Dataset, Example
from jaxnn.errors import Error, require
from jaxnn.tasks import shades
from jaxnn.tasks.cases import Case, View
from jaxnn.tasks.description import describe
from jaxnn.tasks.finetuning.plan import Defaults, Objective, Plan, Settings
from jaxnn.tasks.metrics import ratio
from jaxnn.tasks.prediction import Predictor
from jaxnn.tasks.preprocessing import Preprocessing
from jaxnn.tasks.readings import plain
from jaxnn.tasks.readings.reading import as_image
from jaxnn.tasks.results import Prediction
from jaxnn.tasks.scaling import psnr
from jaxnn.tasks.task import Figure, Outcome, Report, Task, register
from jaxnn.tasks.tiles import Tiling, enlarged

_DEFAULTS = Defaults(epochs=10, least_steps=300, rate=1e-3, batch_size=4)
_PATCH, _SHOWN = 48, 96


def _plan(predictor: Predictor, data: Path, settings: Settings) -> Plan:
    how, tiling = predictor.preprocessing, _upscaling(predictor)
    training, validation = datasets.for_training(datasets.photos, data, settings.val, settings.seed)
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
        loss=Objective.of_samples(
            how.normalize, partial(_loss, predictor.fed(how).output_scaling, residual)
        ),
        defaults=_DEFAULTS,
        mirrors=settings.mirror is not False,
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
    """The mean absolute error, in shades. `how` is the output's scale, and a residual's input's."""
    last, (small, truth) = replace(how, channels_first=False), sample
    y = as_image(graph, output)
    if residual:
        y += enlarged(last.normalize(small), residual)
    return abs((y - last.normalize(truth)) / np.array(how.norm, np.float32)).mean()


def _result(predictor: Predictor, got: Outcome) -> Prediction:
    y = as_image(predictor.net.graph, got.outputs[0])
    picture = shades.stretched(shades.picture(y, predictor.output_scaling))
    return Prediction(got.outputs, image=picture)


def _psnr(predictor: Predictor, dataset: Dataset) -> Report:
    paths = [path for path, _ in dataset.examples]
    values = [psnr(*_restored(predictor, path)) for path in paths]
    cases = [
        Case(
            255 / 10 ** (value / 20), "", f"{value:.2f} dB", views=partial(_views, predictor, path)
        )
        for path, value in zip(paths, values)
    ]
    return {
        "psnr": float(np.mean(values)),
        "cases": cases,
        "resampled": ratio(values),
        "error_name": "RMS error in shades",
    }


def _restored(predictor: Predictor, path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The model's enlargement of a bicubic reduction of a photo, and the photo."""
    photo, scale = image.load(path), _upscaling(predictor).scale
    height, width = (n // scale for n in photo.shape[:2])
    require(height and width, f"{path}: is too small to be reduced")
    truth = Image.fromarray(photo[: height * scale, : width * scale])
    result = predictor(np.asarray(truth.resize((width, height), Image.Resampling.BICUBIC))).image
    return result, np.asarray(truth.convert("L") if result.ndim == 2 else truth)


def _views(predictor: Predictor, path: Path) -> dict[str, View]:
    """The part with the most detail, which is the same for any model."""
    result, truth = _restored(predictor, path)
    edges = Image.fromarray(truth).convert("L").filter(ImageFilter.FIND_EDGES)
    detail = np.asarray(edges.reduce(_SHOWN))[
        : truth.shape[0] // _SHOWN or 1, : truth.shape[1] // _SHOWN or 1
    ]
    top, left = np.multiply(np.unravel_index(detail.argmax(), detail.shape), _SHOWN)
    part = np.s_[top : top + _SHOWN, left : left + _SHOWN]
    return {"truth": truth[part], "prediction": result[part]}


def _upscaling(predictor: Predictor) -> Tiling:
    if not (tiling := predictor.tiling) or tiling.scale == 1:
        source = predictor.net.graph.source
        raise Error(f"{source}: does not enlarge by a whole factor, so photos alone tell nothing")
    return tiling


register(
    Task(
        name="image",
        families=[plain.readings],
        result=_result,
        report=lambda found, sheet: {"saved": sheet.save("out.png", found.image)},
        dataset=datasets.photos,
        measure=_psnr,
        figures={"psnr": Figure("PSNR", "{:.2f} dB", point=1)},
        planners={None: _plan},
    )
)
