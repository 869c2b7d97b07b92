"""Scenes with labels in YOLO's format, and the usual score of a detector on them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

import jaxnn


class Scene(NamedTuple):
    photo: Path
    objects: np.ndarray
    """A row for each: class, x and y of the centre, width and height."""


def read_scenes(folder: Path) -> list[Scene]:
    """A photo without a `.txt` has no objects."""
    scenes = []
    for photo in jaxnn.image.files_in(folder):
        labels = photo.with_suffix(".txt")
        numbers = labels.read_text(encoding="utf-8-sig").split() if labels.exists() else []
        scenes.append(Scene(photo, np.array(numbers, float).reshape(-1, 5)))
    return scenes


def write_scenes(folder: Path, **counts: int) -> Path:
    """Up to three discs, squares and triangles of any colour, on a blotchy background."""
    rng, side = np.random.default_rng(0), 192
    for part, count in counts.items():
        (folder / part).mkdir(parents=True)
        for index in range(count):
            blotches = Image.fromarray(rng.integers(60, 140, (6, 6, 3), np.uint8))
            draw, lines = ImageDraw.Draw(photo := blotches.resize((side, side))), []
            for quarter in rng.permutation(4)[: rng.integers(1, 4)]:
                label, size = rng.integers(3), rng.uniform(0.15, 0.4) * rng.uniform(0.85, 1.15, 2)
                low = np.array(divmod(quarter, 2)) / 2 + rng.uniform(0, 0.5 - size)
                x1, y1, x2, y2 = (np.append(low, low + size) * side).tolist()
                color = tuple(rng.permutation([rng.integers(190, 256), *rng.integers(256, size=2)]))
                if label == 2:
                    draw.polygon([x1, y2, x2, y2, (x1 + x2) / 2, y1], color)
                else:
                    (draw.rectangle if label else draw.ellipse)([x1, y1, x2, y2], color)
                lines.append(" ".join(map(str, [label, *(low + size / 2), *size])) + "\n")
            photo.save(folder / part / f"{index}.png")
            (folder / part / f"{index}.txt").write_text("".join(lines))
    return folder


def _overlaps(box: np.ndarray, objects: np.ndarray) -> np.ndarray:
    center, size = objects[:, 1:3], objects[:, 3:]
    sides = np.minimum(box[2:], center + size / 2) - np.maximum(box[:2], center - size / 2)
    shared = sides.clip(0).prod(1)
    return shared / (size.prod(1) + (box[2:] - box[:2]).prod() - shared)


def mean_average_precision(detections: list[np.ndarray], scenes: list[Scene]) -> float:
    """Pascal VOC's, at IoU 0.5, from each scene's rows of class, score and corners."""
    precisions = []
    for label in np.unique(np.concatenate([scene.objects[:, 0] for scene in scenes])):
        truths = [scene.objects[scene.objects[:, 0] == label] for scene in scenes]
        found = [(row, i) for i, rows in enumerate(detections) for row in rows if row[0] == label]
        matched: set[tuple[int, int]] = set()
        hits = np.zeros(len(found), bool)
        for rank, (row, i) in enumerate(sorted(found, key=lambda item: -item[0][1])):
            overlaps = _overlaps(row[2:], truths[i])
            if overlaps.max(initial=0) >= 0.5:
                hits[rank] = (match := (i, int(overlaps.argmax()))) not in matched
                matched.add(match)
        precision = hits.cumsum() / np.arange(1, len(hits) + 1)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        precisions.append(envelope[hits].sum() / sum(map(len, truths)))
    return float(np.mean(precisions))
