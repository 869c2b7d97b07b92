"""`jaxnn shrink` on Fashion-MNIST: to an eighth, and to the size of each format's own quantiser.

Usage: python bench/shrinking.py FOLDER eighth|ncnn|tflite|onnx [MODEL...]

The peers are ncnn2table and ncnn2int8 on the PATH, ai-edge-quantizer and ONNX Runtime's quantiser.
The data and the fine-tuned models are kept in FOLDER. Linux only.
"""

import subprocess
import sys
from pathlib import Path
from typing import Any

import fashion
import numpy as np
from harness import corpus, timed_command

import jaxnn
from jaxnn.files import files_of
from jaxnn.tasks.preprocessing import IMAGENET, RAW

MODELS = {
    "squeezenet.param": ("ncnn/squeezenet_v1_1", RAW, 64, 3),
    "mobilenet_v2.tflite": ("applications/mobilenet_v2_nchw_int8.tflite", IMAGENET, 64, 2),
    "resnet8.tflite": ("tflite/resnet8_cifar_f32.tflite", RAW, 32, 3),
}
"""The source of each, its preprocessing, its size and its epochs."""
SUFFIXES = {"ncnn": ".param", "tflite": ".tflite", "onnx": ".onnx"}
TRAINING, VALIDATION, CALIBRATION = 10_000, 4000, 256


def dataset(folder: Path) -> Path:
    if not (data := folder / "fashion").exists():
        fashion.write_folders(data / "train", slice(TRAINING))
        fashion.write_folders(data / "val", slice(-VALIDATION, None))
        fashion.write_folders(data / "test", slice(None), "t10k")
    return data


def tuned(name: str, data: Path) -> jaxnn.Net:
    if not (path := data.with_name(name)).exists():
        source, scaling, size, epochs = MODELS[name]
        net = jaxnn.optimize(jaxnn.load(corpus() / source).dequantized())
        net = jaxnn.tasks.describe(net, mean=scaling.mean, norm=scaling.norm)
        jaxnn.save(jaxnn.tasks.finetune(net, data, size=(size, size), epochs=epochs), path)
    return jaxnn.load(path)


def by_ncnn(source: Path, samples: list[np.ndarray], path: Path) -> None:
    names = [path.with_name(f"sample{n}.npy") for n in range(len(samples))]
    for name, x in zip(names, samples):
        np.save(name, x)
    (listed := path.with_name("samples.txt")).write_text("".join(f"{x}\n" for x in names))
    table, shape = path.with_suffix(".table"), f"shape={[*samples[0].shape[::-1]]}".replace(" ", "")
    commands: Any = (
        ["ncnn2table", *files_of(source), listed, table, shape, "method=kl", "type=1"],
        ["ncnn2int8", *files_of(source), *files_of(path), table],
    )
    for command in commands:
        subprocess.run(command, check=True, capture_output=True)


def by_tflite(source: Path, samples: list[np.ndarray], path: Path) -> None:
    from int8_tflite import by_the_peer

    by_the_peer(source, np.stack(samples)[:, None], path)


def by_onnx(source: Path, samples: list[np.ndarray], path: Path) -> None:
    """Static, by channel, with its default calibration."""
    from onnxruntime import quantization

    (name,), pending = jaxnn.load(source).inputs, iter(samples)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(({name: x[None]} for x in pending), None)

    quantization.quantize_static(source, path, Reader(), per_channel=True)


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in files_of(path))


def like(net: jaxnn.Net, source: jaxnn.Net) -> jaxnn.Net:
    said: Any = {key: source.metadata.get(key) for key in ("mean", "norm", "labels")}
    return jaxnn.tasks.describe(net, **said)


def report(path: Path, source: jaxnn.Net, data: Path) -> None:
    net = like(jaxnn.load(path), source)
    accuracy = jaxnn.tasks.evaluate(net, data, split="test", runtime=True)["accuracy"]
    print(f"{path.name:36}{size_of(path):12,} bytes{accuracy:9.2%} of the test set", flush=True)


def compare(name: str, data: Path, job: str) -> None:
    net, stem = tuned(name, data), Path(name).stem
    suffix = SUFFIXES.get(job, Path(name).suffix)
    source, peer, small = (data.with_name(f"{stem}-{x}{suffix}") for x in ("fp32", "peer", job))
    if job == "tflite" and name.endswith(suffix):  # Traced anew, it has the peer's signature.
        x = np.zeros(net.input_shapes[0] or (), np.float32)
        net = like(jaxnn.from_jax(net, x, format="tflite"), net)
    jaxnn.save(jaxnn.optimize(net), source, storage="fp32")
    if job == "eighth":
        limits = "--max-bytes", str(size_of(source) // 8), "--max-drop", "1"
        timed_command("shrink", source, data, "-o", small, *limits)
        return
    how = jaxnn.tasks.Predictor(jaxnn.load(source)).preprocessing
    photos = np.random.default_rng(0).permutation(sorted(map(str, data.glob("train/*/*"))))
    samples = [np.asarray(how.prepared(jaxnn.image.load(x))) for x in photos[:CALIBRATION]]
    {"ncnn": by_ncnn, "tflite": by_tflite, "onnx": by_onnx}[job](source, samples, peer)
    report(peer, net, data)
    timed_command("shrink", source, data, "-o", small, "--max-bytes", str(size_of(peer)))


if __name__ == "__main__":
    for each in sys.argv[3:] or MODELS:
        compare(each, dataset(Path(sys.argv[1])), sys.argv[2])
