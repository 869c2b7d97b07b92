"""Fashion-MNIST under XNNPACK: float, and int8 by jaxnn and by ai-edge-quantizer.

Usage: python bench/int8_tflite.py FOLDER [NET...]

It needs `pip install ai-edge-quantizer`. The models are kept in FOLDER, and a float one that is
already there is not trained again.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fashion
import jax
import numpy as np
import optax
from ai_edge_quantizer import quantizer, recipe
from harness import corpus, machine, runtime_function

import jaxnn
from jaxnn.cli.process import use_a_device_for_each_core

NETS = {"resnet8_cifar_f32": (0.0, 1.0), "mobilenet_v1_025_uint8": (128.0, 1 / 128)}
"""The mean and the norm of each."""
BATCH, STEPS = 32, 1000
CALIBRATION_IMAGES, DISTILLATION_IMAGES = 256, 2048
IMAGES, LABELS = fashion.read("train")


def inputs(name: str, net: jaxnn.Net, pixels: np.ndarray) -> np.ndarray:
    (mean, norm), (_, size, _, _) = NETS[name], net.input_shapes[0] or ()
    photos = np.stack([fashion.prepared(x, size).transpose(1, 2, 0)[None] for x in pixels])
    return (photos - np.float32(mean)) * np.float32(norm)


def trained(name: str) -> jaxnn.Net:
    """It ends at the logits. Traced anew, it has the signature that the peer needs."""
    net = jaxnn.load(corpus() / "tflite" / f"{name}.tflite").dequantized()
    net = net.replace_head(10).without_softmax()

    def batches() -> Iterator[Any]:
        for chosen in (
            np.random.default_rng(0).permutation(len(LABELS))[: STEPS * BATCH].reshape(-1, BATCH)
        ):
            yield inputs(name, net, IMAGES[chosen])[:, 0], LABELS[chosen].astype(np.int32)

    def loss(model: jaxnn.Net, batch: Any) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(batch[0]), batch[1]).mean()

    jaxnn.fit(net, batches(), loss, jaxnn.relative_adam(8e-3, STEPS), chunked=True)
    return jaxnn.from_jax(net, inputs(name, net, IMAGES[:1])[0], format="tflite")


def by_the_peer(source: Path, samples: np.ndarray, path: Path) -> None:
    """Its static int8, with float inputs and outputs like ours."""
    peer = quantizer.Quantizer(str(source), recipe.static_wi8_ai8())
    for end in ("INPUT", "OUTPUT"):
        peer.update_quantization_recipe(
            ".*", recipe.TFLOperationName[end], algorithm_key="no_quantize"
        )
    (name,) = jaxnn.load(source).signature("serving_default").inputs
    ranges = peer.calibrate({"serving_default": [{name: x} for x in samples]})
    path.write_bytes(peer.quantize(ranges).quantized_model)


def compare(name: str, folder: Path) -> None:
    paths = {
        each: folder / f"{name}-{each}.tflite"
        for each in ("float", "peer", "calibrated", "distilled")
    }
    if not paths["float"].exists():
        jaxnn.save(trained(name), paths["float"])
    samples = inputs(name, net := jaxnn.load(paths["float"]), IMAGES[:DISTILLATION_IMAGES])
    by_the_peer(paths["float"], samples[:CALIBRATION_IMAGES], paths["peer"])
    jaxnn.save(int8 := jaxnn.quantize(net, samples[:CALIBRATION_IMAGES]), paths["calibrated"])
    jaxnn.save(jaxnn.distill(int8, net, list(samples)), paths["distilled"])
    (pixels, labels), expected = fashion.read("t10k"), None
    for variant, path in paths.items():
        run = runtime_function(path)
        logits = np.vstack([run(inputs(name, net, x[None])[0])[0] for x in pixels])
        expected = logits if expected is None else expected
        accuracy, error = np.mean(logits.argmax(1) == labels), np.mean((logits - expected) ** 2)
        print(f"{name:24}{variant:12}{accuracy:9.2%}{error:16.4f}", flush=True)


if __name__ == "__main__":
    use_a_device_for_each_core(BATCH)
    (scratch := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    print(machine())
    print(f"{'':36}{'accuracy':>9}{'MSE of logits':>16}")
    for each in sys.argv[2:] or NETS:
        compare(each, scratch)
