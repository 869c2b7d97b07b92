"""Measuring a classifier, whatever its inputs are."""

from collections.abc import Iterable

import numpy as np

from jaxnn.data.datasets.dataset import Dataset
from jaxnn.tasks import metrics
from jaxnn.tasks.cases import Case
from jaxnn.tasks.description import fitted_labels
from jaxnn.tasks.matching import class_numbers
from jaxnn.tasks.metrics import Answers
from jaxnn.tasks.pictures import caption
from jaxnn.tasks.prediction import Predictor
from jaxnn.tasks.results import Prediction
from jaxnn.tasks.task import Report

_RANKS = 20
"""A class's curve takes in the examples for which it is among so many best of the dataset's."""


def measured(predictor: Predictor, dataset: Dataset, predictions: Iterable[Prediction]) -> Report:
    """From a prediction for each example."""
    names, numbers = dataset.names, class_numbers(predictor, dataset)
    labels = fitted_labels(predictor.net.graph.labels, predictor.reading())
    own = {number: index for index, number in enumerate(numbers)}
    table = np.zeros((len(names), len(names) + 1), int)  # The last is any class that it lacks.
    answers, cases = [], []
    for (_, truth), found in zip(dataset.examples, predictions):
        guess, scores = own.get(found.classes[0], -1), np.nan_to_num(found.scores)
        table[truth, guess] += 1
        answer = names[guess] if guess >= 0 else caption(found.classes[0], labels)
        cases.append(Case(guess != truth, names[truth], answer, scores[0]))
        rows = np.flatnonzero(np.isin(found.classes, numbers))[:_RANKS]
        classes = np.array([own[number] for number in found.classes[rows]], np.int32)
        answers.append(
            Answers(classes, scores[rows], np.where(classes == truth, 1, -1).astype(np.int8))
        )
    each, curves = metrics.by_class(names, table, Answers.joined(answers))
    return {
        "accuracy": float(table.trace() / len(cases)),
        "classes": {name: {"accuracy": rates["recall"], **rates} for name, rates in each.items()},
        "confusion": {"classes": names, "counts": table.tolist()},
        "cases": cases,
        "resampled": metrics.ratio([not case.error for case in cases]),
        "charts": [curves],
    }
