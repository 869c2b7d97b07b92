"""Which of a model's outputs each class of a dataset is."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy

from jaxnn.data.datasets.dataset import Dataset, classes_of
from jaxnn.errors import Error, note, quoted
from jaxnn.tasks import metrics
from jaxnn.tasks.description import fitted_labels
from jaxnn.tasks.prediction import Predictor

_PHOTOS_OF_A_CLASS = 32
_STANDARD_ERRORS = 1.8
"""By which an order must beat the others. Two right answers for each class are just enough."""
_SAME_OBJECT = 0.5
_ADVICE = "name its outputs, in order, with `describe(labels=...)`"


def matched(predictor: Predictor, dataset: Dataset, *, at_best: bool = False) -> Dataset:
    """The dataset with its `class_numbers` fixed, by which models derived from this are measured.

    `at_best` takes the order that suits the model best, however little it stands out, and says
    nothing. That serves to compare ways of feeding the model, most of which are wrong.
    """
    numbers = class_numbers(predictor, dataset, at_best=at_best)
    return replace(dataset, numbers=tuple(numbers.tolist()))


def class_numbers(predictor: Predictor, dataset: Dataset, *, at_best: bool = False) -> np.ndarray:
    """The model's number for each of the dataset's `names`.

    Names are looked up among its labels, and names that are numbers go by those. Otherwise the
    model's answers on the photos tell, or it is an error. A class that neither the model nor any
    photo has gets -1.
    """
    if dataset.numbers is not None or not dataset.names:
        return np.array(dataset.numbers or (), int)
    reading, names = predictor.reading(), dataset.names
    labels = fitted_labels(predictor.net.graph.labels, reading)
    numbers: Any = _as_numbers(names, reading.classes or len(labels) or None)
    if labels and (numbers is None or any(map(str.isdecimal, labels))):
        numbers = _by_name(predictor, dataset, labels)
    if numbers is None:
        numbers = _measured(predictor, dataset, at_best)
    return np.array([-1 if n is None else reading.first_class + n for n in numbers])


def find_class(name: str, labels: Sequence[str]) -> int | None:
    """The label that is the name, or else the one that differs in case and spacing only."""
    if name in labels:
        return labels.index(name)
    folded = list(map(_folded, labels))
    return folded.index(_folded(name)) if _folded(name) in folded else None


def _folded(name: str) -> str:
    """A Mac spells the accents in a folder's name otherwise than a text file does."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _as_numbers(names: Sequence[str], count: int | None) -> list[int] | None:
    """Those that the names spell. All of a model's classes may also be counted from 1."""
    numbers = [int(name) for name in names if name.isdecimal() and len(name) < 10]
    if len(set(numbers)) < len(names):
        return None
    if sorted(numbers) == list(range(1, len(names) + 1)) and count == len(names):
        return [number - 1 for number in numbers]
    return numbers if count is None or max(numbers) < count else None


def _by_name(predictor: Predictor, dataset: Dataset, labels: Sequence[str]) -> list[Any]:
    names, source = dataset.names, predictor.net.graph.source
    if list(labels) == names:
        return list(range(len(names)))
    found = [find_class(name, labels) for name in names]
    if predictor.reading().task == "semantic" and found[0] is None and 0 not in found:
        found[0] = 0 if "background" in f"{names[0]} {labels[0]}".lower() else None
    used = sorted({number for _, truth in dataset.examples for number in classes_of(truth)})
    if unknown := [names[n] for n in used if n < len(names) and found[n] is None]:
        raise Error(
            f"{dataset.path}: has the class {quoted(unknown)}, which is not among the labels "
            f"of {source}: give others with `describe(labels=...)`"
        )
    for name, number in (pair for pair in zip(names, found) if pair[1] is not None):
        if len(same := [n for n, label in enumerate(labels) if label == labels[number or 0]]) > 1:
            raise Error(f"{source}: {name!r} may be any of the outputs {quoted(same)}: {_ADVICE}")
        if len(twins := [other for other, n in zip(names, found) if n == number]) > 1:
            raise Error(f"{dataset.path}: {quoted(twins)} are one class of {source}: merge them")
    return found


def _measured(predictor: Predictor, dataset: Dataset, at_best: bool) -> np.ndarray:
    """A dataset's own order of classes stands, unless the model's answers speak against it."""
    reading, source, names = predictor.reading(), predictor.net.graph.source, dataset.names
    if reading.classes not in (None, len(names)):
        raise Error(
            f"{dataset.path}: has {len(names)} classes, and {source} has {reading.classes}: "
            + _ADVICE
        )
    if reading.classes == 1:
        return np.zeros(1, int)
    truths, guesses = np.array([*_answers(predictor, dataset)], int).reshape(-1, 2).T
    guesses = (guesses - reading.first_class).clip(0)
    table = metrics.confusion(truths, guesses, max(len(names), guesses.max(initial=0) + 1))
    counts = table.sum(1, keepdims=True)
    rates, variances = table / counts.clip(1), table / counts.clip(1) ** 2
    own, best = scipy.optimize.linear_sum_assignment(
        rates + 1e-9 * np.eye(len(table)), maximize=True
    )
    is_clear = _stands_out(rates[:, best], variances[:, best], counts[:, 0] > 0)
    gain = rates[own, best].sum() - rates.trace()
    if at_best:
        return best[: len(names)]
    if dataset.is_numbered and gain <= (0 if is_clear else np.count_nonzero(counts) / 2):
        return own[: len(names)]
    order = quoted((name for _, name in sorted(zip(best, names))), most=20)
    if not is_clear:
        raise Error(
            f"{source}: has no labels, and its answers on {dataset.path} do not show which class "
            f"each output is (the likeliest order is {order}): {_ADVICE}"
        )
    note(f"{source}: has no labels; its answers on {dataset.path} show their order: {order}")
    return best[: len(names)]


def _stands_out(rates: np.ndarray, variances: np.ndarray, seen: np.ndarray) -> bool:
    """Whether the diagonal beats the exchange of any two classes by more than chance would."""
    lead = rates.diagonal()[:, None] - rates
    spread = variances.diagonal()[:, None] + variances
    is_beaten = lead + lead.T > _STANDARD_ERRORS * np.sqrt(spread + spread.T)
    return bool(seen.any() and (is_beaten | np.eye(len(rates), dtype=bool))[seen].all())


def _answers(predictor: Predictor, dataset: Dataset) -> Iterator[tuple[Any, Any]]:
    """The true class and the model's, for photos, objects or regions of each class."""
    asked: Counter[int] = Counter()
    for index in np.random.default_rng(0).permutation(len(dataset.examples)):
        path, truth = dataset.examples[index]
        if all(asked[number] >= _PHOTOS_OF_A_CLASS for number in classes_of(truth)):
            continue
        asked.update(classes := classes_of(truth))
        found = predictor(photo := dataset.files.read(path))
        if found.class_map is not None:
            pixels = truth.load()
            yield from ((n, np.bincount(found.class_map[pixels == n]).argmax()) for n in classes)
        elif found.boxes is not None:
            boxes = found.boxes / np.tile(photo.shape[1::-1], 2)
            hits = metrics.overlaps(boxes, truth.corners, truth.crowds).T >= _SAME_OBJECT
            for number, row in zip(truth.classes, hits):
                yield from ((number, guess) for guess in found.classes[row][:1])
        else:
            yield truth, found.classes[0]
