"""The one sample that both sides of a comparison get."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from jaxnn import calling, typed
from jaxnn.errors import Error, quoted
from jaxnn.execute import infer_shapes
from jaxnn.graph import Graph
from jaxnn.op import Batch
from jaxnn.ops.ncnn.linear import Embed
from jaxnn.ops.ncnn.quantization import Dequantize, Requantize
from jaxnn.verification.arrays import as_numbers, layouts
from jaxnn.verification.reference import Blobs

_SMALL_INTEGERS = 2
"""Random indices are below this, since nothing says how many there are."""


def random_feeds(graph: Graph, seed: int) -> tuple[Blobs, list[str]]:
    """Uniform over a quantised input's range, and otherwise from 0 to 1."""
    rng, feeds, integers = np.random.default_rng(seed), {}, _int32_blobs(graph)
    for name, shape in zip(graph.inputs, graph.input_shapes):
        if name in graph.caches:
            continue
        if shape is None or graph.free_axes(name):
            raise Error(
                f"declares no shape for the input {name!r}: give an input, or to the command an "
                "image size, as in --size 224"
            )
        tensor = graph.tensors.get(name)
        if tensor and tensor.quantized:
            feeds[name] = tensor.real(rng.integers(*tensor.limits(), shape, endpoint=True))
        elif name in integers or (tensor and not tensor.is_real):
            feeds[name] = rng.integers(_SMALL_INTEGERS, size=shape)
        else:
            feeds[name] = rng.random(shape, np.float32)
    return given_feeds(graph, [feeds])[0], [f"The input is random, from seed {seed}."]


def given_feeds(graph: Graph, arguments: Sequence[Any]) -> tuple[Blobs, list[str]]:
    """Feeds in the net's shapes and types, with a note on each that came in another shape."""
    for named in (each for each in arguments if isinstance(each, Mapping)):
        if unknown := [name for name in named if name not in graph.inputs]:
            raise Error(
                f"has no input {quoted(unknown)}, only {quoted(graph.inputs)}; "
                "activations to compare with go in `against`, or --against"
            )
    bound = calling.bind(graph, arguments)
    graph.require((name for name in graph.inputs if name not in bound), graph.outputs)
    if batches := [name for name, x in bound.items() if isinstance(x, Batch)]:
        raise Error(f"is verified on one sample, but got a batch for {quoted(batches)}")
    given = {name: as_numbers(name, x) for name, x in bound.items()}
    feeds = _declared(graph, given) if graph.tensors else _accepted(graph, given)
    notes = [
        f"The input {name!r} came as {x.shape}, and was rearranged to {feeds[name].shape}."
        for name, x in given.items()
        if x.squeeze().shape != feeds[name].squeeze().shape
    ]
    integers = _int32_blobs(graph)
    for name, x in feeds.items():
        if tensor := graph.tensors.get(name):
            feeds[name] = np.asarray(typed.decoded(name, tensor, x))  # type: ignore[arg-type]
        elif name in graph.int8_inputs:
            feeds[name] = x.astype(np.int8)
        else:
            feeds[name] = x.astype(np.int32 if name in integers else np.float32)
    return feeds, notes


def _int32_blobs(graph: Graph) -> set[str]:
    """The blobs of an ncnn net whose bits are read as int32."""
    found: set[str] = set()
    for node in reversed(graph.nodes):
        passes_on = node.op.only_moves and not found.isdisjoint(node.outputs)
        if passes_on or isinstance(node.op, Embed | Dequantize | Requantize):
            found.update(node.inputs)
    return found


def _declared(graph: Graph, given: Blobs) -> Blobs:
    feeds = {}
    for name, shape in zip(graph.inputs, graph.input_shapes):
        x = given[name]
        assert shape is not None
        options = layouts(x, shape)
        if fitting := options[False] + options[True]:
            x = fitting[0]
        elif x.ndim == len(shape) - 1:  # Another size, which some graphs allow.
            x = x[None]
        is_fixed = name not in graph.tensors or not graph.tensors[name].first_axis_is_free
        if is_fixed and shape[:1] == (1,) and x.ndim == len(shape) and len(x) > 1:
            raise Error(f"is verified on one sample, but the input {name!r} has shape {x.shape}")
        feeds[name] = x
    return feeds


def _accepted(graph: Graph, given: Blobs) -> Blobs:
    """An ncnn file need not declare shapes, so this tries which the layers take."""
    for feeds in _rearranged(given):
        with suppress(Error):
            infer_shapes(graph, feeds, graph.outputs)
            return feeds
    return given  # Running it gives the error.


def _rearranged(given: Mapping[str, np.ndarray]) -> Iterator[Blobs]:
    samples = {name: x[0] if x.ndim > 1 and len(x) == 1 else x for name, x in given.items()}
    # A fourth axis is a batch far more often than it is the single channel of a volume.
    yield {name: samples[name] if x.ndim > 3 else x for name, x in given.items()}
    yield dict(given)
    yield samples
    yield {name: np.moveaxis(x, -1, 0) if x.ndim > 2 else x for name, x in samples.items()}
