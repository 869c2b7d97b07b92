"""`jaxnn demo`."""

import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

from jaxnn.cli import arguments
from jaxnn.files import load, save
from jaxnn.net import Net
from jaxnn.training.fit import fit

FILES = Path(__file__).with_name("demo_files")
TUNING, STEPS, SHOWN = 500, 300, 5
_INK = np.array(list(" .:+#"))


def demo(_: arguments.Demo) -> None:
    with np.load(FILES / "held_out.npz") as data:
        images, labels = data["pixels"] / np.float32(16), data["labels"].astype(int)
    shifted = np.roll(images, (2, 2), axis=(2, 3))
    test = slice(TUNING, None)

    net = load(FILES / "digits.param")
    print("1. digits.param is an ncnn model that reads handwritten digits.")
    print("   (Data: E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, CC BY 4.0.)")
    _report(net, images[test], labels[test])

    print("2. Move the digits two pixels down and to the right, and it fails.")
    _report(net, shifted[test], labels[test])

    print(
        f"3. In jaxnn it has gradients. Fine-tune it on {TUNING} other digits, moved and not.",
        flush=True,
    )
    _fine_tune(
        net, np.concatenate([images[:TUNING], shifted[:TUNING]]), np.tile(labels[:TUNING], 2)
    )

    print("4. Save it as an ncnn model, and load that file.")
    with tempfile.TemporaryDirectory() as folder:
        save(net, path := Path(folder, "tuned.param"))
        ours = _report(load(path), shifted[test], labels[test])
        runtime = net.graph.dialect.runtime
        if not runtime.installed():
            print("With `pip install ncnn`, this demo also runs the saved file in ncnn itself.")
            return
        ncnn = runtime(path, path.with_suffix(".bin"))
        theirs = np.concatenate([ncnn({"image": x}, ["prob"]) for x in shifted[test]])
    print(
        f"5. ncnn itself gets {np.mean(theirs.argmax(1) == labels[test]):.1%} from the same file."
    )
    print(f"   Its probabilities are within {np.abs(theirs - ours).max():.0e} of jaxnn's.")


def _report(net: Net, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    probabilities = np.asarray(net.compile(batched=True)(images))
    guesses = probabilities.argmax(1)
    print()
    for row in np.rint(images[:SHOWN, 0] * 4).astype(int).swapaxes(0, 1):
        print("   " + " ".join(f"|{''.join(_INK[cells])}|" for cells in row))
    verdicts = (
        f"{guess} {'right' if guess == y else 'WRONG'}" for guess, y in zip(guesses, labels)
    )
    print("   " + "".join(f"{verdict:^14} " for verdict in list(verdicts)[:SHOWN]).rstrip())
    print(f"\n   Accuracy on {len(labels)} held-out digits: {np.mean(guesses == labels):.1%}\n")
    return probabilities


def _fine_tune(net: Net, images: np.ndarray, labels: np.ndarray) -> None:
    def loss(model: Net, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
        xs, ys = batch
        return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(model)(xs), ys).mean()

    logits = net.without_softmax()
    chosen = np.random.default_rng(0).integers(len(labels), size=(STEPS, 32))
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, STEPS))
    fit(logits, [(images[batch], labels[batch]) for batch in chosen], loss, optimizer)
    nnx.update(net, nnx.state(logits))
    print()
