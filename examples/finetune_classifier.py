"""Gives a classifier new classes, and trains only its last layers.

The model reads digits, and learns to tell even from odd ones. The data are scikit-learn's copy of
"Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (CC BY 4.0).

Usage: python examples/finetune_classifier.py OUT.param
"""

import sys
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import jaxnn

MODEL = Path(jaxnn.__file__).parent / "cli" / "demo_files" / "digits.param"


def loss(net: jaxnn.Net, batch: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, dict]:
    images, labels = batch
    logits = jax.vmap(net)(images)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return losses.mean(), {"accuracy": logits.argmax(1) == labels}


def main(output: Path) -> jaxnn.History:
    digits = load_digits()
    images = np.pad(digits.images[:, None] / 16, [(0, 0), (0, 0), (2, 2), (2, 2)])
    batches = [(images[i : i + 32], digits.target[i : i + 32] % 2) for i in range(0, 1792, 32)]

    tuned = jaxnn.load(MODEL).replace_head(2)
    logits = tuned.without_softmax()
    frozen = logits.select(before="pool")
    optimizer = optax.adam(3e-3)  # This model never had BatchNorm, so an ordinary rate suits it.
    history = jaxnn.fit(
        logits, batches[:48], loss, optimizer, epochs=4, validation=batches[48:], frozen=frozen
    )
    nnx.update(tuned, nnx.state(logits))
    jaxnn.save(tuned, output)
    return history


if __name__ == "__main__":
    main(Path(sys.argv[1]))
