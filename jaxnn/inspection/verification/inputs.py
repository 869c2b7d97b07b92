"""The one sample that both sides of a comparison get."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxnn.core import Batch, Graph, calling
from jaxnn.data.arrays import as_numbers
from jaxnn.errors import Error, quoted
from jaxnn.inspection.verification.reference import Blobs

_SMALL_INTEGERS = 2
"""Random indices are below this, since nothing says how many there are."""


def random_feeds(graph: Graph, seed: int) -> tuple[Blobs, list[str]]:
    """Uniform over a quantised input's range, and otherwise from 0 to 1."""
    rng, feeds = np.random.default_rng(seed), {}
    for name, shape in zip(graph.inputs, graph.input_shapes):
        if name in graph.caches:
            continue
        if shape is None or graph.free_axes(name):
            raise Error(
                f"declares no shape for the input {name!r}: give an input, or to the command an "
                "image size, as in `size=(224, 224)`"
            )
        if (tensor := graph.tensor(name)).quantized:
            feeds[name] = tensor.real(rng.integers(*tensor.limits(), shape, endpoint=True))
        elif not tensor.is_real:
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
                "activations to compare with go in `against=...`"
            )
    bound = calling.bind(graph, arguments)
    graph.require((name for name in graph.inputs if name not in bound), graph.outputs)
    if batches := [name for name, x in bound.items() if isinstance(x, Batch)]:
        raise Error(f"is verified on one sample, but got a batch for {quoted(batches)}")
    given = {name: as_numbers(name, x) for name, x in bound.items()}
    feeds = graph.dialect.rearrange(graph, given)
    notes = [
        f"The input {name!r} came as {x.shape}, and was rearranged to {feeds[name].shape}."
        for name, x in given.items()
        if x.squeeze().shape != feeds[name].squeeze().shape
    ]
    return {
        n: np.asarray(graph.tensor(n).accept(n, x, np.float32)) for n, x in feeds.items()
    }, notes
