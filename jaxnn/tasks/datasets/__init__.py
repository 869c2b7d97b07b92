"""Datasets, in the layouts in which people have them."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxnn import image
from jaxnn.errors import Error, located, require, warn
from jaxnn.tasks.datasets import class_folders, coco, masks, voc, yolo
from jaxnn.tasks.datasets.dataset import Dataset, MissingSplitError, readable, split_folder

_HELD_OUT = 0.1


def read(task: str, path: Path, split: str) -> Dataset:
    """The split "train", "val" or "test", or the whole of a dataset that has none."""
    with located(path):
        path.stat()
    readers = {"classify": class_folders.read, "semantic": masks.read, "image": _photos}
    if dataset := readers.get(task, read_boxes)(path, split):
        require(dataset.examples, f"{path}: holds no photos")
        return dataset
    raise Error(f"{path}: a detector needs a data.yaml, Pascal VOC's layout or COCO's JSON")


def read_boxes(path: Path, split: str) -> Dataset | None:
    found = (reader.read(path, split) for reader in (yolo, coco, voc))
    return next((scenes.dataset(path) for scenes in found if scenes), None)


def _photos(path: Path, split: str) -> Dataset:
    photos = readable(image.files_in(split_folder(path, split)))
    return Dataset(path, [], [(photo, None) for photo in photos])


def for_training(task: str, path: Path, val: Path | None, seed: int) -> tuple[Dataset, Dataset]:
    """What to train on, and what to validate on. Without a split, a tenth is held out."""
    training = read(task, path, "train")
    try:
        validation = read(task, val or path, "val")
    except MissingSplitError:
        if val:
            raise
        validation = training
    seen = {photo.resolve() for photo, _ in validation.examples}
    if rest := [each for each in training.examples if each[0].resolve() not in seen]:
        if shared := len(training.examples) - len(rest):
            warn(f"{path}: {shared} photos are in both splits, and are not trained on")
        return replace(training, examples=rest), validation
    examples = training.examples
    require(len(examples) > 1, f"{path}: needs more than one photo, to have one for validation")
    order = np.random.default_rng(seed).permutation(len(examples))
    held_out, kept = np.split(order, [max(round(len(examples) * _HELD_OUT), 1)])
    return (
        replace(training, examples=[examples[i] for i in sorted(kept)]),
        replace(training, examples=[examples[i] for i in sorted(held_out)]),
    )
