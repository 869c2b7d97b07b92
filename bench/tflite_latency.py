"""One input of each float TFLite model: `net.compile()` beside LiteRT with XNNPACK."""

import os
import statistics

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from harness import corpus, machine, race

import jaxnn

MODELS = [
    "resnet8_cifar_f32",
    "toycar_autoencoder_f32",
    "mnist_lstm_f32",
    "blazeface_short_f16",
    "blazeface_full_sparse_f16",
    "face_landmark",
    "selfie_segmentation_f16",
    "ultraface_rfb_320_f32",
]


def compare(name: str) -> float:
    path = corpus() / "tflite" / f"{name}.tflite"
    net, interpreter = jaxnn.load(path), Interpreter(str(path), num_threads=os.cpu_count())
    interpreter.allocate_tensors()
    (source,), outputs = interpreter.get_input_details(), interpreter.get_output_details()
    x, ours = np.random.default_rng(0).random(source["shape"], np.float32), net.compile()

    def theirs() -> list[np.ndarray]:
        interpreter.set_tensor(source["index"], x)
        interpreter.invoke()
        return [interpreter.get_tensor(output["index"]) for output in outputs]

    pairs = zip(ours({net.inputs[0]: x}).values(), theirs())
    error = max(np.abs(y - expected).max() / np.abs(expected).max() for y, expected in pairs)
    seconds = race({"jaxnn": lambda: ours(x), "LiteRT": theirs}, rounds=4)
    ratio = seconds["jaxnn"] / seconds["LiteRT"]
    times = "".join(f"{value * 1e3:12.3f}" for value in seconds.values())
    print(f"{name:28}{times}{ratio:8.2f}{error:10.0e}", flush=True)
    return ratio


if __name__ == "__main__":
    print(machine())
    print(f"{'model':28}{'jaxnn, ms':>12}{'LiteRT, ms':>12}{'ratio':>8}{'error':>10}")
    print(f"{'geometric mean':52}{statistics.geometric_mean(map(compare, MODELS)):8.2f}")
