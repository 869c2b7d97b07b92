"""Running a model over time: on the frames of a sound, or on a stream with its state."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxnn.core import Graph, state
from jaxnn.data.sounds import Sound
from jaxnn.errors import Error, located
from jaxnn.net import Net
from jaxnn.tasks import recognition
from jaxnn.tasks.readings import plain
from jaxnn.tasks.readings.reading import Reading
from jaxnn.tasks.results import Prediction


def frames(graph: Graph, sound: Sound) -> tuple[np.ndarray, np.ndarray]:
    """The sound in the model's own rate and input shape, and how much of each frame it fills."""
    with located(graph.source):
        shape, axis = _waveform_shape(graph)
        if not (rate := dict[str, Any](graph.metadata).get("sample_rate")):
            raise Error(
                "does not say at what rate it takes waveforms: give `describe(sample_rate=...)`"
            )
    x = (sound if rate == sound.rate else sound.at(rate)).samples
    length = len(x) if shape[axis] < 0 else shape[axis]
    shares = (len(x) / length - np.arange(math.ceil(len(x) / length))).clip(max=1)
    x = np.pad(x, (0, -len(x) % length))
    return x.reshape(len(shares), *(length if n != 1 else 1 for n in shape)), shares


def _waveform_shape(graph: Graph) -> tuple[Sequence[int], int]:
    """With -1 for a free length. Also the axis of time."""
    shape = graph.input_shapes[0] if len(graph.inputs) == 1 else None
    if shape is None:
        raise Error("takes no sound, as it does not have one input of a declared shape")
    tensor = graph.tensor(graph.inputs[0])
    free = graph.free_axes(graph.inputs[0]) or ((0,) if tensor.signature == (-1,) else ())
    sizes = [-1 if axis in free else n for axis, n in enumerate(shape)]
    long = [axis for axis, n in enumerate(sizes) if n != 1]
    if len(long) != 1 or not tensor.is_real or (tensor.quantized and tensor.limits()[0] >= 0):
        raise Error(
            f"takes {tensor.dtype} {shape}, which is no waveform. Compute the features that it "
            "was trained on, and give those as a .npy"
        )
    return sizes, long[0]


@jax.jit
def _scan(net: Net, frames: Any) -> Any:
    return jax.lax.scan(net.step, net.initial_state(), frames)[1]


def over_frames(net: Net, frames: Any) -> list[np.ndarray]:
    """Each output, with a leading axis for the frames. A model's state runs through them."""
    ys = _scan(net, frames)
    ys = [ys[name] for name in net.outputs] if isinstance(ys, dict) else jax.tree.leaves(ys)
    return [np.asarray(y) for y in ys]


def of_sound(net: Net, sound: Sound) -> tuple[Reading, Prediction]:
    graph = net.graph
    xs, shares = frames(graph, sound)
    outputs, count = over_frames(net, xs), f"{len(xs)} frame{'s' * (len(xs) > 1)}"
    scores = [y for y in outputs if y.ndim > 1 and y.shape[-1] == len(graph.labels)]
    if len(outputs) == 1 and (y := outputs[0])[0].size == y.shape[-1] != xs[0].size:
        scores = outputs  # One vector, and not one of a sound's length.
    if len(scores) != 1 or net.metadata.get("task") == "arrays":
        return Reading("arrays", f"they are for {count} of sound"), Prediction(outputs)
    rows = scores[0].reshape(len(xs), -1, scores[0].shape[-1]).mean(1)
    with located(graph.source):
        found = list(plain.of_vector(graph, rows[0]))
        reading = recognition.choose(found, scores, net.metadata.get("task"))
    if reading.task == "embed":
        reading = replace(reading, why=f"{reading.why}, shown as its mean over {count}")
        return reading, Prediction(outputs, embedding=np.average(rows, 0, shares))
    # A streaming model answers for a moment, and any other for the whole of its window.
    is_stream = bool(state.types(graph))
    y = rows.max(0) if is_stream else np.average(rows, 0, shares)
    order, how = np.argsort(-y, kind="stable"), "highest" if is_stream else "mean"
    why = f"it scores {len(y)} classes, shown as their {how} over {count}"
    return Reading("classify", why, classes=len(y)), Prediction(outputs, order, y[order])
