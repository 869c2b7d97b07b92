"""Embedders, which are measured and trained on class folders. The classes need not be the same."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.core import Graph
from jaxnn.data import datasets
from jaxnn.data.datasets import class_folders
from jaxnn.data.datasets.dataset import Dataset, Example
from jaxnn.data.kinds import PHOTOS, Files
from jaxnn.errors import require
from jaxnn.layers.linear import matmul
from jaxnn.tasks.cases import Case
from jaxnn.tasks.finetuning.classes import declaring
from jaxnn.tasks.finetuning.plan import Defaults, Objective, Plan, Settings, fixed_size
from jaxnn.tasks.metrics import ratio
from jaxnn.tasks.prediction import Predictor
from jaxnn.tasks.preprocessing import Preprocessing
from jaxnn.tasks.readings import plain
from jaxnn.tasks.results import Prediction
from jaxnn.tasks.task import Figure, Report, Task, finite, register

_DEFAULTS = Defaults(epochs=2, least_steps=100, rate=8e-3, batch_size=32)
_TEMPERATURE = 0.1
_OF_A_CLASS = 4
"""So many photos of a class stay together, in a batch and in a part of a dataset."""
_QUERIES_AT_ONCE = 256


class _Classes(Dataset):
    """The truth is a class's name. There are no `names`, since a model has no output for each."""

    def photos(self) -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for path, name in self.examples:
            found.setdefault(name, []).append(path)
        return found

    def thinned(self, most: int) -> Self:
        """It has at least two classes, and each photo keeps others of its own."""
        if len(self.examples) <= most:
            return self
        classes = sorted(self.photos().items(), key=lambda pair: not pair[1][1:])
        classes = classes[: max(most // _OF_A_CLASS, 2)]
        each = max(most // len(classes), 2)
        return replace(self, examples=[(x, name) for name, own in classes for x in own[:each]])

    def parted(self, share: float, seed: int) -> tuple[Self, Self]:
        """Whole classes are held out, unless there are too few to spare."""
        rng, classes = np.random.default_rng(seed), list(self.photos().values())
        if (count := round(share * len(classes))) > 1:
            held = {path for n in rng.permutation(len(classes))[:count] for path in classes[n]}
        else:
            classes = [own for own in classes if len(own) >= _OF_A_CLASS]
            need = f"two classes of {_OF_A_CLASS} photos, to have pairs for validation"
            require(classes[1:], f"{self.path}: needs {need}")
            counts = (max(round(share * len(own)), 2) for own in classes)
            held = {
                own[n] for own, k in zip(classes, counts) for n in rng.permutation(len(own))[:k]
            }
        training = [example for example in self.examples if example[0] not in held]
        validation = [example for example in self.examples if example[0] in held]
        return replace(self, examples=training), replace(self, examples=validation)


def _read(path: Path, split: str, files: Files = PHOTOS) -> Dataset:
    found = class_folders.read(path, split, files)
    return _Classes(path, [], [(photo, found.names[label]) for photo, label in found.examples])


def _pairs(dataset: Dataset) -> dict[str, list[Path]]:
    """The photos of each class that has several."""
    assert isinstance(dataset, _Classes)
    classes = dataset.photos()
    found = {name: photos for name, photos in classes.items() if photos[1:]}
    require(
        found and len(classes) > 1,
        f"{dataset.path}: an embedder needs at least two classes, and two photos of one of them",
    )
    return found


def _unit(vectors: Any) -> Any:
    rows = vectors.reshape(len(vectors), -1).astype(np.float32)
    return rows / ((rows**2).sum(1, keepdims=True) + 1e-20) ** 0.5


def _recall(predictor: Predictor, dataset: Dataset) -> Report:
    """How often the nearest other photo by cosine is of the same class, if there is one to find."""
    findable, (paths, names) = _pairs(dataset), zip(*dataset.examples)
    vectors = _unit(np.stack([predictor(path).embedding for path in paths]))
    cases, hits = [], {name: list[bool]() for name in findable}
    for start in range(0, len(paths), _QUERIES_AT_ONCE):
        for n, cosines in enumerate(vectors[start : start + _QUERIES_AT_ONCE] @ vectors.T, start):
            cosines[n] = -np.inf
            own, other = names[n], names[nearest := int(cosines.argmax())]
            hits.get(own, []).append(own == other)
            views: Any = partial(dict, example=paths[n], nearest=paths[nearest])
            error = float(own != other and own in findable)
            cases.append(Case(error, own, other, cosines[nearest], views=views))
    counts = np.array([name in findable for name in names])
    return {
        "recall_at_1": float(np.concatenate(list(hits.values())).mean()),
        "classes": {name: {"recall_at_1": float(np.mean(own))} for name, own in hits.items()},
        "cases": cases,
        "resampled": ratio(counts & [not case.error for case in cases], counts),
    }


def _plan(predictor: Predictor, data: Path, settings: Settings) -> Plan:
    how, least = fixed_size(predictor), 2 * _OF_A_CLASS
    require(
        (settings.batch_size or least) >= least,
        f"an embedder learns from the pairs in a batch, so `batch_size` must be at least {least}",
    )
    files = predictor.kind.files
    training, validation = datasets.for_training(_read, data, settings.val, settings.seed, files)
    _pairs(training)
    assert isinstance(training, _Classes)
    net = declaring(predictor.net, how.prepared(files.read(training.examples[0][0])), task="embed")
    return Plan(
        net=net,
        trained=net.cut(net.outputs),
        preprocessing=how,
        training=training,
        validation=validation,
        sampler=partial(_samples, files, how, training.photos(), bool(settings.mirror)),
        loss=Objective(lambda x: x, _loss),
        defaults=_DEFAULTS,
        mirrors=bool(settings.mirror),
        chunked=False,
    )


def _samples(
    files: Files,
    how: Preprocessing,
    classes: dict[str, list[Path]],
    mirror: bool,
    examples: Iterable[Example],
    rng: np.random.Generator,
) -> Iterator[Any]:
    """Each example only draws a class, which gives a few of its photos."""
    numbers = {name: np.int32(number) for number, name in enumerate(classes)}
    for _, name in examples:
        for index in np.resize(rng.permutation(len(classes[name])), _OF_A_CLASS):
            data = how.varied(files.read(classes[name][index]), rng, mirror=mirror)
            yield how.prepared(data), numbers[name]


def _loss(_: Graph, outputs: Array, batch: Any) -> Array:
    """The supervised contrastive loss (arXiv:2004.11362), of each photo against all the others."""
    vectors, labels = _unit(outputs), batch[1]
    others = ~jnp.eye(len(labels), dtype=bool)
    logs = jax.nn.log_softmax(jnp.where(others, matmul(vectors, vectors.T) / _TEMPERATURE, -1e4))
    same = others & (labels[:, None] == labels)
    return -(logs * same).sum(1) / same.sum(1).clip(1)


register(
    Task(
        name="embed",
        families=[plain.readings],
        input="any",
        result=lambda _, got: Prediction(got.outputs, embedding=got.outputs[0].ravel()),
        report=lambda found, _: {"embedding": list(map(finite, found.embedding))},
        lines=lambda x: [f"an embedding of {len(x['embedding'])} numbers, which --json prints"],
        dataset=_read,
        measure=_recall,
        figures={"recall_at_1": Figure("recall@1", "{:.1%}")},
        planners={None: _plan},
    )
)
