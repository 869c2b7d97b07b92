"""Fashion-MNIST in ncnn: float, calibrated, distilled and trained int8.

Usage: python bench/int8_accuracy.py FOLDER [NET...]

The models are kept in FOLDER. A float one that is already there is not trained again.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fashion
import jax
import numpy as np
import optax
from flax import nnx
from harness import corpus, machine, ncnn_function

import jaxnn
from jaxnn.cli.process import use_a_device_for_each_core

SIZE, BATCH = 64, 32
FLOAT_STEPS, INT8_STEPS = 1500, 500
CALIBRATION_IMAGES, DISTILLATION_IMAGES = 256, 2048
IMAGES, LABELS = fashion.read("train")


def squeezenet(folder: Path) -> jaxnn.Net:
    return jaxnn.load(corpus() / "ncnn" / "squeezenet_v1_1")


def mobilenet(folder: Path) -> jaxnn.Net:
    """MobileNet v1 0.25, converted from TFLite, with a pooling that takes any size."""
    shipped = jaxnn.load(corpus() / "tflite" / "mobilenet_v1_025_uint8.tflite")
    jaxnn.save(shipped.dequantized(), path := folder / "imagenet.param")
    lines = path.read_text().splitlines()
    path.write_text("\n".join(line + " 7=1 8=1" * line.startswith("Pooling") for line in lines))
    return jaxnn.load(path)


NETS = {"squeezenet": (squeezenet, 1.0), "mobilenet": (mobilenet, 1 / 128)}
"""How to get each, and the factor for its pixels."""


def inputs(pixels: np.ndarray, norm: float) -> np.ndarray:
    return np.stack([fashion.prepared(x, SIZE) - 128 for x in pixels]) * np.float32(norm)


def train(net: jaxnn.Net, norm: float, rate: float, steps: int, seed: int) -> jaxnn.Net:
    def batches() -> Iterator[Any]:
        order = np.random.default_rng(seed).permutation(len(LABELS))
        for chosen in np.resize(order, (steps, BATCH)):
            yield inputs(IMAGES[chosen], norm), LABELS[chosen].astype(np.int32)

    def loss(model: jaxnn.Net, batch: Any) -> jax.Array:
        logits = jax.vmap(model)(batch[0]).reshape(len(batch[0]), -1)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    result, logits = nnx.clone(net), net.without_softmax()
    trainable = nnx.Param, jaxnn.int8.ActivationScale
    jaxnn.fit(
        logits, batches(), loss, jaxnn.relative_adam(rate, steps), trainable=trainable, chunked=True
    )
    nnx.update(result, nnx.state(logits))
    return result


def compare(name: str, folder: Path) -> None:
    source, norm = NETS[name]
    if not (path := folder / f"{name}-float.param").exists():
        tuned = train(source(folder).replace_head(10), norm, 8e-3, FLOAT_STEPS, seed=0)
        jaxnn.save(tuned, path, storage="fp32")
    net, unlabelled = jaxnn.load(path), list(inputs(IMAGES[:DISTILLATION_IMAGES], norm))
    calibrated = jaxnn.quantize(net, unlabelled[:CALIBRATION_IMAGES], method="kl")
    variants = {
        "float": lambda: net,
        "calibrated": lambda: calibrated,
        "distilled": lambda: jaxnn.distill(calibrated, net, unlabelled),
        "trained": lambda: train(calibrated, norm, 5e-4, INT8_STEPS, seed=1),
        "float, trained as long": lambda: train(net, norm, 5e-4, INT8_STEPS, seed=1),
    }
    pixels, labels = fashion.read("t10k")
    tests, expected = inputs(pixels, norm), None
    for index, (variant, make) in enumerate(variants.items()):
        jaxnn.save(make().without_softmax(), path := folder / f"{name}-{index}.param")
        run = ncnn_function(path)
        logits = np.stack([np.ravel(run(x)) for x in tests])
        outputs = np.stack([logits, jax.nn.softmax(logits)])
        expected = outputs if expected is None else expected
        errors = "".join(f"{x:16.3g}" for x in np.mean((outputs - expected) ** 2, (1, 2)))
        print(
            f"{name:12}{variant:24}{np.mean(logits.argmax(1) == labels):9.2%}{errors}", flush=True
        )


if __name__ == "__main__":
    use_a_device_for_each_core(BATCH)
    (scratch := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    print(machine())
    print(f"{'':36}{'accuracy':>9}{'MSE of logits':>16}{'of outputs':>16}")
    for each in sys.argv[2:] or NETS:
        compare(each, scratch)
