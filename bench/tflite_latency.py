"""One input of TFLite models, float and then int8: `net.compile()` beside LiteRT with XNNPACK.

Usage: python bench/tflite_latency.py [MODEL...]
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from harness import agreement, corpus, mean_ratio, tabulate
from PIL import Image

import jaxnn
from jaxnn.cli.process import cores
from jaxnn.formats.tflite.runtime import LiteRT
from jaxnn.inspection.timing import race

MODELS = [
    "blazeface_short_f16",
    "blazeface_full_sparse_f16",
    "face_landmark",
    "selfie_segmentation_f16",
    "ultraface_rfb_320_f32",
]
INT8 = [
    "vww_96_int8",
    "mobilenet_v1_025_uint8",
    "deeplabv3_dm05_uint8",
    "movenet_lightning_int8",
    "yolov8n_192_int8",
]


def photo(shape: np.ndarray, dtype: type) -> np.ndarray:
    """In noise a segmenter finds nothing, and all-zero results would hide any difference."""
    image = Image.open(corpus() / "images" / "astronaut.jpg").convert("RGB")
    pixels = np.asarray(image.resize(shape[2:0:-1]), np.float32)[None]
    return pixels / 255 if dtype == np.float32 else (pixels + np.iinfo(dtype).min).astype(dtype)


def compare(name: str) -> dict[str, float]:
    # Up to the logits, since a saturated softmax would hide any difference.
    net = jaxnn.load(corpus() / "tflite" / f"{name}.tflite").without_softmax()
    with TemporaryDirectory() as folder:
        jaxnn.save(net, path := Path(folder, "model.tflite"))
        interpreter = Interpreter(model_content=path.read_bytes(), num_threads=cores())
        interpreter.allocate_tensors()
        (source,), outputs = interpreter.get_input_details(), interpreter.get_output_details()
        x, ours = photo(source["shape"], source["dtype"]), net.compile()
        # XNNPACK rounds integers otherwise than the reference kernels, whose results jaxnn gives.
        names = [output["index"] for output in outputs]
        expected = LiteRT(path, reference=name in INT8)({source["index"]: x}, names)

    def theirs() -> list[np.ndarray]:
        interpreter.set_tensor(source["index"], x)
        interpreter.invoke()
        return [interpreter.get_tensor(output["index"]) for output in outputs]

    error = agreement(ours(x), expected)
    a, b = race({"jaxnn": lambda: ours(x), "LiteRT": theirs}).values()
    return {"jaxnn, ms": a * 1e3, "LiteRT, ms": b * 1e3, "ratio": a / b, "error": error}


def float_tflite() -> float:
    return mean_ratio(tabulate(MODELS, compare))


def int8_tflite() -> float:
    return mean_ratio(tabulate(INT8, compare))


if __name__ == "__main__":
    for names in [sys.argv[1:]] if sys.argv[1:] else [MODELS, INT8]:
        tabulate(names, compare)
