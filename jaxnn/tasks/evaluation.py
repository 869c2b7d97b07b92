"""Measuring a model on a dataset, by its task's own metric."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxnn import image
from jaxnn.core import Job, Shape
from jaxnn.errors import Error, require
from jaxnn.net import Net, unpack
from jaxnn.tasks import datasets, metrics
from jaxnn.tasks.datasets import masks
from jaxnn.tasks.datasets.dataset import Dataset
from jaxnn.tasks.description import fitted_labels
from jaxnn.tasks.matching import class_numbers
from jaxnn.tasks.pictures import caption
from jaxnn.tasks.prediction import Predictor
from jaxnn.tasks.scaling import psnr
from jaxnn.tasks.tiles import Tiling

Report = dict[str, Any]
_THRESHOLD, _OVERLAP = 0.001, 0.7
"""A curve of precision needs the weak detections too. These are Ultralytics' settings."""
TITLES = {
    "accuracy": "accuracy",
    "map50": "box mAP50",
    "map50_95": "box mAP50-95",
    "miou": "mIoU",
    "psnr": "PSNR",
}
_MOST_BOXES = 300
"""For each photo, as in Ultralytics, unless one has more than a third as many objects."""


def predictor_for(
    net: Net, size: Sequence[int] | str | None, *, runtime: bool = False
) -> Predictor:
    predictor = Predictor(net, size=size, threshold=_THRESHOLD, overlap=_OVERLAP)
    predictor._most_boxes = _MOST_BOXES
    if runtime:
        predictor._run = _in_runtime(net)
    return predictor


def dataset_for(predictor: Predictor, data: Path, split: str) -> Dataset:
    if (reading := predictor.reading()).task not in _MEASURES:
        source = predictor.net.graph.source
        raise Error(f"{source}: jaxnn has no metric for its task: {reading}")
    return datasets.read(reading.task, data, split)


def measure(predictor: Predictor, dataset: Dataset) -> Report:
    figures = _MEASURES[predictor.reading().task](predictor, dataset)
    return {"photos": len(dataset.examples), **figures}


def score(report: Report) -> float:
    """The figure by which to compare two reports."""
    return [report[key] for key in TITLES if key in report][-1]


def figures(report: Report) -> dict[str, str]:
    """As they are shown, by title."""
    formats = {"accuracy": "{:.1%}", "psnr": "{:.2f} dB"}
    shown = (key for key in TITLES if key in report)
    return {TITLES[key]: formats.get(key, "{:.3f}").format(report[key]) for key in shown}


def headline(report: Report, when: str) -> str:
    """Such as "box mAP50 after: 0.912, box mAP50-95: 0.634"."""
    texts = (f"{title}: {text}" for title, text in figures(report).items())
    return ", ".join(texts).replace(":", f" {when}:", 1)


def _in_runtime(net: Net) -> Callable[[Any], list[np.ndarray]]:
    graph, weights = unpack(net.cut(net.outputs, net.inputs))
    graph.dialect.runtime.require()
    (name,), batch = graph.inputs, graph.dialect.batch_shape

    @cache
    def opened(shape: Shape) -> tuple[Any, Job]:
        with tempfile.TemporaryDirectory() as folder:
            model = replace(graph, input_shapes=(shape,)), weights
            job = graph.dialect.job(model, graph.outputs, Path(folder), as_loaded=False)
            return graph.dialect.runtime(*job.files), job

    def run(x: np.ndarray) -> list[np.ndarray]:
        runtime, job = opened(shape := (*batch, *x.shape))
        ys = runtime(
            {job.keys[name]: graph.tensor(name).quantize(x.reshape(shape))},
            [job.keys[n] for n in graph.outputs],
        )
        real = (graph.tensor(n).dequantize(y) for n, y in zip(graph.outputs, ys))
        return [y[0] if batch and y.shape[:1] == batch else y for y in real]

    return run


def _overall(classes: dict[str, dict[str, float]], *keys: str) -> Report:
    means = {key: float(np.mean([each[key] for each in classes.values()] or 0)) for key in keys}
    return {**means, "classes": classes}


def _accuracy(predictor: Predictor, dataset: Dataset) -> Report:
    own = {number: index for index, number in enumerate(class_numbers(predictor, dataset))}
    photos, truths = zip(*dataset.examples)
    other = len(dataset.names)  # The last column is for any class that the dataset lacks.
    guesses = [own.get(predictor(image.load(photo)).classes[0], other) for photo in photos]
    table = metrics.confusion(np.array(truths), np.array(guesses), other + 1)[:-1]
    classes = {
        name: {"accuracy": float(row[index] / row.sum())}
        for index, (name, row) in enumerate(zip(dataset.names, table))
        if row.any()
    }
    return {
        "accuracy": float(table.trace() / len(photos)),
        "classes": classes,
        "confusion": {"classes": dataset.names, "counts": table.tolist()},
    }


def _map(predictor: Predictor, dataset: Dataset) -> Report:
    _check_keypoints(predictor, dataset)
    numbers, total = class_numbers(predictor, dataset), metrics.AveragePrecision()
    predictor._most_boxes = max(_MOST_BOXES, *(3 * len(y.classes) for _, y in dataset.examples))
    for path, truth in dataset.examples:
        found = predictor(photo := image.load(path))
        boxes, classes = found.boxes / np.tile(photo.shape[1::-1], 2), numbers[truth.classes]
        total.add(boxes, found.classes, found.scores, truth.corners, classes, truth.crowds)
    curves = total.by_class()
    each = {
        name: {"map50": float(curves[number][0]), "map50_95": float(curves[number].mean())}
        for name, number in zip(dataset.names, numbers)
        if number in curves
    }
    return _overall(each, "map50", "map50_95")


def _check_keypoints(predictor: Predictor, dataset: Dataset) -> None:
    if predictor.reading().task == "pose" and dataset.keypoints:
        count = predictor(image.load(dataset.examples[0][0])).keypoints.shape[1]
        if count != dataset.keypoints:
            raise Error(
                f"{dataset.path}: has {dataset.keypoints} keypoints for each object, and "
                f"{predictor.net.graph.source} gives {count}"
            )


def _miou(predictor: Predictor, dataset: Dataset) -> Report:
    count = predictor.reading().classes or masks.UNLABELLED
    masks.check_classes(dataset, len(dataset.names) or count)
    labels = fitted_labels(predictor.net.graph.labels, predictor.reading())
    known_count = predictor.reading().classes or len(labels)
    if dataset.examples[0][1].is_binary and not dataset.names and known_count > 2:
        raise Error(
            f"{dataset.path}: its masks show one class, which may be any of the model's "
            f"{known_count}: name it in a labels.txt there"
        )
    numbers = class_numbers(predictor, dataset) if dataset.names else np.arange(count)
    table = np.zeros((count, count), int)
    for path, mask in dataset.examples:
        truth, guess = mask.load(), predictor(image.load(path)).class_map
        known = truth != masks.UNLABELLED
        table += metrics.confusion(numbers[truth[known]], guess[known].clip(0, count - 1), count)
    require(table.any(), f"{dataset.path}: has no labelled pixel")
    unions = table.sum(0) + table.sum(1) - table.diagonal()
    names = dict(zip(numbers.tolist(), dataset.names))
    each = {
        names.get(n) or caption(n, labels): {"miou": float(table[n, n] / unions[n])}
        for n in np.flatnonzero(unions).tolist()
    }
    return _overall(each, "miou")


def _psnr(predictor: Predictor, dataset: Dataset) -> Report:
    """Each photo is reduced bicubically, and the model's enlargement compared with it in RGB."""
    scale, values = upscaling(predictor).scale, []
    for path, _ in dataset.examples:
        photo = image.load(path)
        height, width = (n // scale for n in photo.shape[:2])
        require(height and width, f"{path}: is too small to be reduced")
        truth = Image.fromarray(photo[: height * scale, : width * scale])
        small = truth.resize((width, height), Image.Resampling.BICUBIC)
        result = predictor(np.asarray(small)).image
        expected = np.asarray(truth.convert("L") if result.ndim == 2 else truth, np.float32)
        values.append(psnr(result, expected))
    return {"psnr": float(np.mean(values))}


def upscaling(predictor: Predictor) -> Tiling:
    if not (tiling := predictor.tiling) or tiling.scale == 1:
        source = predictor.net.graph.source
        raise Error(f"{source}: does not enlarge by a whole factor, so photos alone tell nothing")
    return tiling


_MEASURES = {
    "classify": _accuracy,
    **dict.fromkeys(("detect", "segment", "pose"), _map),
    "semantic": _miou,
    "image": _psnr,
}
