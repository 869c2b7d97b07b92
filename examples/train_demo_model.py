"""Trains the digit classifier of `jaxnn demo` from nothing but its graph.

The data are scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, 1998, CC BY 4.0).

Usage: python examples/train_demo_model.py jaxnn/cli/demo_files
"""

import sys
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import jaxnn

GRAPH = """\
7767517
7 7
Input        image  0 1 image 0=12 1=12 2=1
Convolution  conv1  1 1 image conv1 0=16 1=3 4=1 5=1 6=144 9=1
Convolution  conv2  1 1 conv1 conv2 0=32 1=3 4=1 5=1 6=4608 9=1
Pooling      pool   1 1 conv2 pool 1=2 2=2
InnerProduct hidden 1 1 pool hidden 0=48 1=1 2=55296 9=1
InnerProduct logits 1 1 hidden logits 0=10 1=1 2=480
Softmax      prob   1 1 logits prob
"""
TRAINING = 1000


def main(folder: Path) -> None:
    digits, rng = load_digits(), np.random.default_rng(0)
    order = rng.permutation(len(digits.target))
    pixels = np.pad(digits.images[order, None], [(0, 0), (0, 0), (2, 2), (2, 2)])
    images, labels = pixels / 16, digits.target[order]

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "digits.param").write_text(GRAPH)
    net = jaxnn.load(folder / "digits.param", seed=0)
    logits = net.cut("logits")
    optimizer = nnx.Optimizer(
        logits, optax.adam(optax.cosine_decay_schedule(3e-3, 600)), wrt=nnx.Param
    )

    @nnx.jit
    def step(model: jaxnn.Net, optimizer: nnx.Optimizer, xs: jax.Array, ys: jax.Array) -> None:
        def loss(model: jaxnn.Net) -> jax.Array:
            return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(model)(xs), ys).mean()

        optimizer.update(model, nnx.grad(loss)(model))

    for batch in rng.integers(TRAINING, size=(600, 32)):
        step(logits, optimizer, images[batch], labels[batch])
    nnx.update(net, nnx.state(logits))

    jaxnn.save(net, folder / "digits.param", storage="fp16")
    held_out = slice(TRAINING, None)
    np.savez_compressed(
        folder / "held_out.npz",
        pixels=np.uint8(pixels[held_out]),
        labels=np.uint8(labels[held_out]),
    )
    guesses = jax.vmap(jaxnn.load(folder))(images[held_out]).argmax(1)
    print(f"held-out accuracy: {np.mean(guesses == labels[held_out]):.1%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
