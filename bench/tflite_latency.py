"""One input of each float TFLite model: `net.compile()` beside LiteRT with XNNPACK."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from harness import agreement, corpus, tabulate

import jaxnn
from jaxnn.cli.process import cores
from jaxnn.inspection.timing import race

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


def compare(name: str) -> dict[str, float]:
    # Up to the logits, since a saturated softmax would hide any difference.
    net = jaxnn.load(corpus() / "tflite" / f"{name}.tflite").without_softmax()
    with TemporaryDirectory() as folder:
        jaxnn.save(net, path := Path(folder, "model.tflite"))
        interpreter = Interpreter(model_content=path.read_bytes(), num_threads=cores())
    interpreter.allocate_tensors()
    (source,), outputs = interpreter.get_input_details(), interpreter.get_output_details()
    x, ours = np.random.default_rng(0).random(source["shape"], np.float32), net.compile()

    def theirs() -> list[np.ndarray]:
        interpreter.set_tensor(source["index"], x)
        interpreter.invoke()
        return [interpreter.get_tensor(output["index"]) for output in outputs]

    error = agreement(ours(x), theirs())
    a, b = race({"jaxnn": lambda: ours(x), "LiteRT": theirs}).values()
    return {"jaxnn, ms": a * 1e3, "LiteRT, ms": b * 1e3, "ratio": a / b, "error": error}


if __name__ == "__main__":
    tabulate(MODELS, compare)
