"""Fashion-MNIST (Xiao, Rasul and Vollgraf; MIT licence), from Debian's `dataset-fashion-mnist`."""

import gzip
import os
from pathlib import Path

import numpy as np
from harness import ncnn_function
from PIL import Image

import jaxnn

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def read(part: str) -> tuple[np.ndarray, np.ndarray]:
    """The grey images and the labels of "train" or "t10k"."""
    images = gzip.decompress((FOLDER / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((FOLDER / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    return np.frombuffer(images[16:], np.uint8).reshape(-1, 28, 28), np.frombuffer(
        labels[8:], np.uint8
    )


def write_folders(folder: Path, rows: slice | int, part: str = "train") -> Path:
    """Some images, or the first so many, in a folder for each class."""
    rows = rows if isinstance(rows, slice) else slice(rows)
    for index, (pixels, label) in enumerate(zip(*(each[rows] for each in read(part)))):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / str(label) / f"{index}.png")
    return folder


def prepared(pixels: np.ndarray, size: int) -> np.ndarray:
    """Plain pixels, as with `--norm 1`."""
    photo = jaxnn.image.resize(np.stack([pixels] * 3, -1), (size, size))
    return np.ascontiguousarray(jaxnn.image.normalize(photo))


def accuracy_in_ncnn(path: Path, size: int) -> float:
    """On the 10,000 test images."""
    run = ncnn_function(path)
    return float(np.mean([np.argmax(run(prepared(x, size))) == y for x, y in zip(*read("t10k"))]))
