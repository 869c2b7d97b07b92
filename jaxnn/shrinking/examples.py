"""The data in three parts: one to train on, one that chooses, and one that judges the choice."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from jaxnn.data.datasets.dataset import Dataset
from jaxnn.errors import Error, quietly, require
from jaxnn.net import Net
from jaxnn.tasks.evaluation import dataset_for, measure, predictor_for, score
from jaxnn.tasks.finetuning.plan import Settings
from jaxnn.tasks.finetuning.recovery import labelled_plan
from jaxnn.tasks.matching import matched
from jaxnn.tasks.prediction import Predictor
from jaxnn.tasks.samples import Samples

_HELD_OUT = 0.3
_FEWEST, _MOST, _FLOPS = 200, 5000, 2e12
"""A candidate is measured on as many examples as take so many FLOPs, and the winner on double."""
_TRIAL = 16


@dataclass(frozen=True)
class Examples:
    training: Samples
    """In a random order."""
    choosing: Dataset
    judging: Dataset
    has_labels: bool
    labelled: Dataset | None
    """The examples of `training`, if the task's own loss can train on them."""

    def fingerprint(self) -> list[bytes]:
        files = Dataset(self.choosing.path, [], [(path, None) for path in self.training.paths])
        return [x.fingerprint() for x in (self.labelled or files, self.choosing, self.judging)]


def parted(
    net: Net,
    floats: Net,
    samples: Samples,
    validation: Dataset | None,
    data: Path,
    settings: Settings,
    flops: int,
) -> Examples:
    """What `finetune` validates on chooses. A test split judges, or else one half of that does.

    `samples` and `validation` are as `samples_and_dataset` gives them, and may overlap.
    """
    paths, held = samples.paths, validation or Dataset(data, [], [(x, None) for x in samples.paths])
    if plan := validation and labelled_plan(Predictor(floats), data, settings):
        paths, held = [path for path, _ in plan.training.examples], plan.validation
    unseen = _places(held)
    if not (paths := [path for path in paths if os.path.realpath(path) not in unseen]):
        require(held.examples[4:], f"{data}: needs at least 5 files, to hold some out")
        rest, held = held.parted(_HELD_OUT, settings.seed)
        paths = [path for path, _ in rest.examples]
    if not (judging := validation and _test_split(net, data, _places(held), paths)):
        require(held.examples[1:], f"{held.path}: needs at least 2 examples for validation")
        held, judging = held.parted(0.5, settings.seed)
    most = int(np.clip(_FLOPS / max(flops, 1), _FEWEST, _MOST))
    order = np.random.default_rng(settings.seed).permutation(len(paths))
    training = replace(samples, paths=[paths[index] for index in order])
    parts = held.thinned(most), judging.thinned(2 * most)
    return Examples(training, *parts, bool(validation), plan.training if plan else None)


def _places(dataset: Dataset) -> set[str]:
    return {os.path.realpath(path) for path, _ in dataset.examples}


def _test_split(net: Net, data: Path, held: set[str], training: list[Path]) -> Dataset | None:
    """It must have examples of its own, and labels: a contest's has none."""
    used, predictor = held.union(map(os.path.realpath, training)), predictor_for(net, None)
    with suppress(Error), quietly():
        test = dataset_for(predictor, data, "test")
        if used.isdisjoint(_places(test)):
            test = matched(predictor, test)
            return test if score(measure(predictor, test.thinned(_TRIAL))) > 0 else None
    return None
