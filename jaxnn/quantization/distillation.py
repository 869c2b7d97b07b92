"""Tunes an int8 net toward the float net's outputs, which needs no labels."""

from collections.abc import Iterable
from typing import Any

from jaxnn.net import Net
from jaxnn.quantization.quantize import check_int8
from jaxnn.training import distillation
from jaxnn.training.distillation import BATCH_SIZE, STEPS


def distill(
    net: Net,
    teacher: Net,
    samples: Iterable[Any],
    *,
    steps: int = STEPS,
    batch_size: int = BATCH_SIZE,
    rate: float = 5e-5,
    seed: int = 0,
    progress: bool = True,
) -> Net:
    """A new int8 net, whose weights and activation scales are tuned to give the teacher's outputs.

    It is `jaxnn.distill`, at a rate that suits int8.

    Args:
        net: An int8 net. In TFLite's, the scales stay as they are.
        teacher: The float net that it was made from.
        samples: Inputs of one size. A sequence is read as needed, and another iterable into memory.
        rate: The size of a step, as a fraction of the size of a layer's weights.

    >>> int8 = jaxnn.quantize(net, xs, method="minmax")
    >>> distill(int8, net, xs, steps=1, progress=False).outputs
    ('prob',)
    """
    check_int8(net.graph)
    options: Any = {"steps": steps, "batch_size": batch_size, "rate": rate, "seed": seed}
    return distillation.distill(net, teacher, samples, **options, progress=progress)
