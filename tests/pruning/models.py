"""Small nets and datasets to prune with."""

import numpy as np
from PIL import Image

import jaxnn
from tests.oracle import write_model


def conv(name, source, inputs, outputs, window=1, more="", groups=1):
    kind = "ConvolutionDepthWise" if groups > 1 else "Convolution"
    size = inputs // groups * outputs * window**2
    ids = f"0={outputs} 1={window} 4={window // 2} 5=1 6={size} {f'7={groups}' * (groups > 1)}"
    return f"{kind} {name} 1 1 {source} {name} {ids} {more}"


def prunable(folder):
    lines = [
        "Input x 0 1 x 0=8 1=8 2=3",
        conv("a", "x", 3, 32, 1, "9=1"),
        conv("b", "a", 32, 48, 3, "9=1"),
        "Pooling pool 1 1 b pool 0=1 4=1",
        "InnerProduct logits 1 1 pool logits 0=2 1=1 2=96",
    ]
    net = jaxnn.load(write_model(folder, *lines), seed=0)
    return jaxnn.tasks.describe(net, labels=["dark", "light"], norm=1 / 255)


def write_shades(folder):
    rng = np.random.default_rng(0)
    for name, low in {"dark": 0, "light": 128}.items():
        (folder / name).mkdir(parents=True)
        for index in range(5):
            pixels = rng.integers(low, low + 128, (8, 8, 3), np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{index}.png")
    return folder
