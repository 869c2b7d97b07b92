"""Teaches a 2x upscaler to remove noise as well, with a pixel loss on patches of your photos.

It suits models that take RGB from 0 to 1 and may crop a margin, such as waifu2x's.

Usage: python examples/finetune_upscaler.py MODEL PHOTOS OUT.param
"""

import sys
from pathlib import Path

import jax
import numpy as np

import jaxnn

PATCH, NOISE = 64, 0.06
Batch = tuple[np.ndarray, np.ndarray]


def random_batch(photos: list[np.ndarray], rng: np.random.Generator, count: int = 8) -> Batch:
    """Small, noisy patches, and the clean ones of twice their size."""
    patches = []
    for index in rng.integers(len(photos), size=count):
        top, left = rng.integers(np.subtract(photos[index].shape[:2], PATCH) + 1)
        patch = photos[index][top : top + PATCH, left : left + PATCH]
        patches.append(jaxnn.image.normalize(patch, norm=1 / 255))
    clean = np.stack(patches)
    small = clean.reshape(count, 3, PATCH // 2, 2, PATCH // 2, 2).mean((3, 5))
    return small + rng.normal(0, NOISE, small.shape), clean


def loss(net: jaxnn.Net, batch: Batch) -> jax.Array:
    noisy, clean = batch
    result = jax.vmap(net)(noisy)
    inner = slice(margin := (PATCH - result.shape[-1]) // 2, PATCH - margin)
    return abs(result - clean[..., inner, inner]).mean()


def main(model: Path, folder: Path, output: Path, steps: int = 100) -> tuple[float, float]:
    """Gives the mean error before, and that of the saved file."""
    net, rng = jaxnn.load(model), np.random.default_rng(0)
    photos = [jaxnn.image.load(path) for path in jaxnn.image.files_in(folder)]
    held_out = random_batch(photos, rng)
    before = float(loss(net, held_out))
    batches = (random_batch(photos, rng) for _ in range(steps))
    jaxnn.fit(net, batches, loss, jaxnn.relative_adam(steps=steps))
    jaxnn.save(net, output, storage="fp32")
    return before, float(loss(jaxnn.load(output), held_out))


if __name__ == "__main__":
    model, photos, output = map(Path, sys.argv[1:])
    print("mean error: {:.4f} before, {:.4f} after".format(*main(model, photos, output)))
