"""Semantic segmenters, which are measured and trained on photos with masks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from PIL import Image

from jaxnn import image
from jaxnn.core import Graph, forms
from jaxnn.data import datasets
from jaxnn.data.datasets import masks
from jaxnn.data.datasets.dataset import Dataset, Example
from jaxnn.data.photos import load_reduced
from jaxnn.errors import Error, quoted, require
from jaxnn.net import Net
from jaxnn.passes.dataflow import features, heads
from jaxnn.tasks import metrics, pictures, results
from jaxnn.tasks.cases import Case, Mark, Marked, View
from jaxnn.tasks.description import fitted_labels
from jaxnn.tasks.finetuning import classes
from jaxnn.tasks.finetuning.augmentation import placed, recolored
from jaxnn.tasks.finetuning.plan import OWN_LOSS, Defaults, Objective, Plan, Settings, fixed_size
from jaxnn.tasks.matching import class_numbers, find_class
from jaxnn.tasks.prediction import Predictor
from jaxnn.tasks.readings import plain
from jaxnn.tasks.readings.reading import as_image
from jaxnn.tasks.results import Prediction
from jaxnn.tasks.task import Figure, Outcome, Report, Sheet, Task, register

_DEFAULTS = Defaults(epochs=10, least_steps=300, rate=4e-3, batch_size=4)
_MOST_ZOOM = 1.3
_LEAST_PROBABILITY = 1e-4
_MOST_SHARES = 4


def _plan(predictor: Predictor, data: Path, settings: Settings) -> Plan:
    net, how = predictor.net, fixed_size(predictor)
    training, validation = datasets.for_training(masks.read, data, settings.val, settings.seed)
    samples, scores = classes.samples_of(training, how), _scores(net)
    y = as_image(scores.graph, np.asarray(scores(samples[0])))
    old = max(y.shape[-1], 2)
    count = _class_count(training, validation, old)
    known, names = fitted_labels(net.graph.labels, predictor.reading())[:old], training.names
    sources = [find_class(name, known) for name in names] or [None] * count
    if count == old and set(sources) == set(range(old)):  # The app's order of classes stays.
        examples = [(photo, mask.renumbered(sources)) for photo, mask in training.examples]
        names, sources = list(known), list(range(old))
        training = replace(training, names=names, examples=examples)
    if count == old and not (names and known):
        sources, names = list(range(count)), names or list(known)
    layers, notes = heads(net.graph), []
    if sources != list(range(old)) and (count > 2 or y.shape[-1] > 1):
        notes.append(f"the head is replaced, as its number of outputs is {y.shape[-1]}")
        net = _with_classes(net, layers, sources, y.shape[-1], samples)
    labels = tuple(names or (f"class {index}" for index in range(count)))
    net = classes.declaring(net, samples[0], labels=labels, task="semantic")
    return Plan(
        net=net,
        trained=_scores(net),
        preprocessing=how,
        training=training,
        validation=validation,
        sampler=partial(_samples, (how.size or ())[::-1], bool(settings.mirror)),
        loss=Objective.of_samples(
            how.normalize, partial(_loss, bool(0 <= y.min() <= y.max() <= 1))
        ),
        defaults=_DEFAULTS,
        mirrors=bool(settings.mirror),
        heads=layers if notes else (),
        notes=notes,
    )


def _scores(net: Net) -> Net:
    """The net up to its logits or, where a sigmoid follows them, its probabilities."""
    picks = [node for node in net.graph.nodes if isinstance(net.graph.form(node), forms.ArgMax)]
    return (net.cut(picks[-1].inputs[0]) if picks else net).without_softmax()


def _class_count(training: Dataset, validation: Dataset, old: int) -> int:
    seen = masks.classes_in(training) | masks.classes_in(validation)
    count = len(training.names) or max(max(seen, default=0) + 1, 2)
    if not training.names and len(seen) <= count / 2 and count > 2:
        if count > old:
            raise Error(
                f"{training.path}: its masks have the values {quoted(sorted(seen))}: number the "
                "classes from 0, or name them all in a labels.txt there"
            )
        count = old  # They are a few of the model's own.
    for dataset in training, validation:
        masks.check_classes(dataset, count)
    return count


def _with_classes(
    net: Net, layers: Sequence[str], sources: Sequence[int | None], old: int, samples: Any
) -> Net:
    graph = net.graph
    if [features(graph, node) for node in graph.nodes if node.name in layers] != [old]:
        raise Error(
            f"{graph.source}: its last layer cannot take {len(sources)} classes: {OWN_LOSS}"
        )
    mixture = classes.mixture(sources if old > 1 else [0] * len(sources), old)
    return classes.with_outputs(net, {layers[0]: mixture}, samples)


def _samples(
    size: Sequence[int], mirror: bool, examples: Iterable[Example], rng: np.random.Generator
) -> Iterator[Any]:
    for path, mask in examples:
        extent = np.multiply(size, rng.uniform(1, _MOST_ZOOM, 2))
        place = size, (size - extent) * rng.uniform(0, 1, 2), extent
        photo = placed(Image.fromarray(load_reduced(path, 2 * max(size))), *place)
        pair = recolored(photo, rng), placed(Image.fromarray(mask.load()), *place, masks.UNLABELLED)
        step = -1 if mirror and rng.random() < 0.5 else 1
        yield tuple(np.asarray(picture)[:, ::step] for picture in pair)


def _loss(gives_probabilities: bool, graph: Graph, output: Array, sample: Any) -> Array:
    y, truth = as_image(graph, output), sample[1]
    if y.shape[:2] != truth.shape:
        y = jax.image.resize(y, (*truth.shape, y.shape[-1]), "bilinear")
    if gives_probabilities:
        y = jnp.log(y + _LEAST_PROBABILITY) - jnp.log(1 - y + _LEAST_PROBABILITY)
    if gives_probabilities or y.shape[-1] == 1:
        targets = truth[..., None] == (np.arange(y.shape[-1]) if y.shape[-1] > 1 else 1)
        losses = optax.sigmoid_binary_cross_entropy(y, targets.astype(y.dtype)).sum(-1)
    else:
        losses = optax.softmax_cross_entropy(y, jax.nn.one_hot(truth, y.shape[-1]))
    return jnp.where(truth == masks.UNLABELLED, 0, losses).mean()


def _result(predictor: Predictor, got: Outcome) -> Prediction:
    y = as_image(predictor.net.graph, got.outputs[0])
    return Prediction(got.outputs, class_map=results.class_map(y, got.placement.original))


def _report(found: Prediction, sheet: Sheet) -> Report:
    indices, counts = np.unique(found.class_map, return_counts=True)
    pixels = found.class_map.astype(np.uint8 if indices[-1] < 256 else np.uint16)
    return {
        "shares": [sheet.scored(indices[n], counts[n] / pixels.size) for n in np.argsort(-counts)],
        "mask": sheet.save("mask.png", pixels),
        "saved": sheet.save("out.png", pictures.drawn(sheet.photo, found, sheet.labels)),
    }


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
    own = dict(zip(numbers.tolist(), dataset.names))
    names = [own.get(n) or pictures.caption(n, labels) for n in range(count)]
    table, cases, areas = np.zeros((count, count), int), [], []
    for example in dataset.examples:
        maps = partial(_maps, predictor, numbers, count, *example)
        _, truth, guess = maps()
        table += (pairs := metrics.confusion(truth[truth >= 0], guess[truth >= 0], count))
        areas.append(np.stack([pairs.diagonal(), pairs.sum(0) + pairs.sum(1) - pairs.diagonal()]))
        error = 1 - pairs.trace() / pairs.sum() if pairs.any() else 0
        there, given = (_shares(pairs.sum(axis), names) for axis in (1, 0))
        cases.append(Case(error, there, given, views=partial(_views, maps, names)))
    require(table.any(), f"{dataset.path}: has no labelled pixel")
    unions = table.sum(0) + table.sum(1) - table.diagonal()
    used = np.flatnonzero(unions).tolist()
    each = {
        names[n]: {"miou": float(table[n, n] / unions[n]), **metrics.rates(table, [n])}
        for n in used
    }
    return {
        "miou": float(np.mean([figures["miou"] for figures in each.values()])),
        "classes": each,
        "confusion": {
            "classes": [names[n] for n in used],
            "counts": table[np.ix_(used, used)].tolist(),
        },
        "cases": cases,
        "resampled": metrics.ratio(*np.stack(areas, 1)),
        "error_name": "share of wrong pixels",
    }


def _maps(
    predictor: Predictor, numbers: np.ndarray, count: int, path: Path, mask: masks.Mask
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The photo, the model's number for each pixel's class or -1, and its guess."""
    photo, pixels = image.load(path), mask.load()
    truth = np.where(pixels == masks.UNLABELLED, -1, numbers.take(pixels, mode="clip"))
    return photo, truth, predictor(photo).class_map.clip(0, count - 1)


def _shares(counts: np.ndarray, names: Sequence[str]) -> str:
    largest = np.argsort(-counts)[: min(np.count_nonzero(counts), _MOST_SHARES)]
    return ", ".join(f"{names[n]} {counts[n] / counts.sum():.0%}" for n in largest)


def _views(maps: Callable[[], Any], names: Sequence[str]) -> dict[str, View]:
    photo, truth, guess = maps()

    def tinted(class_map: np.ndarray) -> Marked:
        """A class's name stands at a pixel in its middle."""
        places = {n: np.argwhere(class_map == n) for n in np.unique(class_map) if n > 0}
        middles = {n: x[abs(x - x.mean(0)).sum(1).argmin(), ::-1] for n, x in places.items()}
        marks = [Mark("truth", np.tile(place, 2), names[n]) for n, place in middles.items()]
        return Marked(pictures.drawn(photo, Prediction(class_map=class_map), names), marks)

    mistakes = Mark("false", np.zeros(4), "", mask=(truth >= 0) & (truth != guess))
    return {
        "truth": tinted(truth.clip(0)),
        "prediction": tinted(guess),
        "wrong pixels": Marked(photo // 2, [mistakes]),
    }


register(
    Task(
        name="semantic",
        families=[plain.readings],
        result=_result,
        report=_report,
        dataset=masks.read,
        measure=_miou,
        figures={"miou": Figure("mIoU")},
        planners={None: _plan},
    )
)
