"""Gives Yolo-Fastest 1.1 new classes, trains its raw heads, and measures the saved file in ncnn.

DATA has `train/` and `val/`. Each holds photos, and for each photo a `.txt` in YOLO's format: a
line `class x y width height` for each object, in fractions of the photo. Without DATA, scenes of
discs, squares and triangles are generated.

Usage: python examples/finetune_detector.py MODEL OUT.param [DATA]
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from detection_data import Scene, mean_average_precision, read_scenes, write_scenes
from flax import nnx

import jaxnn

# From the model's last layers: the heads, named as their blobs are, and the anchors by stride.
HEADS = ["120_854", "129_922"]
LEVELS = {32: [(115, 73), (119, 199), (242, 238)], 16: [(12, 18), (37, 49), (52, 132)]}
ANCHORS = np.array(list(LEVELS.values()))
SIZE, BATCH = 192, 16
Batch = tuple[np.ndarray, list[np.ndarray]]


def prepared(path: Path) -> np.ndarray:
    photo = jaxnn.image.resize(jaxnn.image.load(path), (SIZE, SIZE))
    return np.ascontiguousarray(jaxnn.image.normalize(photo, norm=1 / 255))


def targets(objects: np.ndarray) -> list[np.ndarray]:
    """For each head, `(anchors, h, w, 6)`: x, y, log width, log height, objectness and class.

    An object goes to the cell of its centre, and to the anchor that is most like it.
    """
    grids = [np.zeros((3, SIZE // stride, SIZE // stride, 6), np.float32) for stride in LEVELS]
    for label, *box in objects:
        ratios = np.log(np.multiply(box[2:], SIZE) / ANCHORS)
        level, anchor = np.unravel_index(np.abs(ratios).sum(-1).argmin(), ANCHORS.shape[:2])
        cell, within = np.divmod(np.clip(box[:2], 0, 0.999) * grids[level].shape[1], 1)
        grids[level][anchor, int(cell[1]), int(cell[0])] = *within, *ratios[level, anchor], 1, label
    return grids


def loss(net: jaxnn.Net, batch: Batch) -> jax.Array:
    images, grids = batch
    total = jnp.zeros(())
    for output, target in zip(jax.vmap(net)(images), grids):
        raw = jnp.moveaxis(output.reshape(len(output), 3, -1, *output.shape[2:]), 2, -1)
        classes = jax.nn.one_hot(target[..., 5].astype(int), raw.shape[-1] - 5)
        box = jnp.concatenate([jax.nn.sigmoid(raw[..., :2]), raw[..., 2:4]], axis=-1)
        of_objects = 2 * abs(box - target[..., :4]).sum(-1)
        of_objects += optax.sigmoid_binary_cross_entropy(raw[..., 5:], classes).sum(-1)
        presence = optax.sigmoid_binary_cross_entropy(raw[..., 4], target[..., 4])
        total += (presence + target[..., 4] * of_objects).sum()
    return total / len(images)


def batches(scenes: list[Scene], seed: int) -> Iterator[Batch]:
    order = np.random.default_rng(seed).permutation(len(scenes))
    for chosen in order[: len(order) // BATCH * BATCH].reshape(-1, BATCH):
        images = np.stack([prepared(scenes[i].photo) for i in chosen])
        yield (
            images,
            [np.stack(level) for level in zip(*(targets(scenes[i].objects) for i in chosen))],
        )


def detect_in_ncnn(path: Path, scenes: list[Scene]) -> Iterator[np.ndarray]:
    import ncnn

    with ncnn.Net() as net:
        net.load_param(str(path))
        net.load_model(str(path.with_suffix(".bin")))
        for scene in scenes:
            x = prepared(scene.photo)
            with net.create_extractor() as extractor:
                extractor.input("data", ncnn.Mat(x).clone())
                _, rows = extractor.extract("output")
                yield np.zeros((0, 6)) if rows.empty() else np.array(rows) - [1, 0, 0, 0, 0, 0]


def main(model: Path, output: Path, data: Path, epochs: int = 8) -> float:
    training, held_out = read_scenes(data / "train"), read_scenes(data / "val")
    classes = 1 + int(max(scene.objects[:, 0].max(initial=0) for scene in training))

    # The detection layer's number of classes follows that of the heads.
    detector = jaxnn.load(model).replace_head(3 * (5 + classes), layers=HEADS)
    for head in HEADS:  # Start by seeing objects nowhere, as in nearly every cell.
        bias = detector.weights[head]["bias"]
        bias[...] = bias[...].at[4 :: 5 + classes].set(-4.5)
    raw = detector.cut(HEADS)
    optimizer = jaxnn.relative_adam(1e-2, steps=epochs * (len(training) // BATCH))
    jaxnn.fit(raw, lambda epoch: batches(training, epoch), loss, optimizer, epochs=epochs)
    nnx.update(detector, nnx.state(raw))
    jaxnn.save(detector, output)
    return mean_average_precision(list(detect_in_ncnn(output, held_out)), held_out)


if __name__ == "__main__":
    model, output, *given = map(Path, sys.argv[1:])
    with tempfile.TemporaryDirectory() as scratch:
        data = given[0] if given else write_scenes(Path(scratch), train=640, val=200)
        print(f"mAP at IoU 0.5, measured in ncnn: {main(model, output, data):.3f}")
