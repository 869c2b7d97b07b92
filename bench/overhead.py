"""The fixed cost of a call: a net of one ReLU on 16 numbers, beside a jitted identity."""

import jax
import numpy as np
from harness import tabulate

import jaxnn
from jaxnn.inspection.timing import race


def compare(name: str) -> dict[str, float]:
    x, (format, way) = np.ones(16, np.float32), name.split()
    net, identity = jaxnn.from_jax(jax.nn.relu, x, format=format), jax.jit(lambda x: x)  # type: ignore[arg-type]
    ours = net.compile() if way == "compiled" else net
    a, b = race({"jaxnn": lambda: ours(x), "identity": lambda: identity(x)}).values()
    return {"jaxnn, us": a * 1e6, "identity, us": b * 1e6, "ratio": a / b}


if __name__ == "__main__":
    for way in ("compiled", "called"):
        tabulate([f"ncnn {way}", f"tflite {way}"], compare)
