"""The `.bin`: each layer's arrays, one after another."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from jaxnn.errors import Error, quoted, warn
from jaxnn.graph import Graph
from jaxnn.loaders.ncnn import storage
from jaxnn.loaders.ncnn.storage import TAGS, Storage
from jaxnn.loaders.ncnn.wiring import Origin
from jaxnn.loaders.rounding import RoundingWatch
from jaxnn.op import NetWeights
from jaxnn.ops.ncnn.custom import Custom


def read(path: Path, graph: Graph) -> tuple[Graph, NetWeights]:
    """The weights, and a graph that remembers how they were stored."""
    ops = (node.op for node in graph.nodes)
    unknown = dict.fromkeys(op.kind for op in ops if isinstance(op, Custom) and not op.definition)
    culprit = (
        f"the unknown layer type {quoted(unknown)} may have weights, which "
        "@jaxnn.register_layer(name, weights=...) declares"
    )
    weights: dict[str, dict[str, jax.Array]] = {}
    nodes = []
    with path.open("rb") as file:
        for node in graph.nodes:
            storages = {}
            for spec in node.op.weights():
                try:
                    count = math.prod(spec.stored_shape)
                    flat, storages[spec.name] = storage.read(file, count, tagged=spec.tagged)
                except Error as error:
                    hint = f"; {culprit}" if unknown else ""
                    raise Error(f"the {spec.name} of {node} {error}{hint}") from None
                array = flat.reshape(spec.stored_shape).transpose(spec.order)
                values = np.ascontiguousarray(array, np.float32)
                weights.setdefault(node.name, {})[spec.name] = jax.device_put(values)
            assert isinstance(node.origin, Origin)
            nodes.append(replace(node, origin=Origin(node.origin.name, tuple(storages.items()))))
        left = storage.remaining(file)
    if left and unknown:
        raise Error(f"has {left} bytes left over: {culprit}")
    if left:
        warn(f"{path}: has {left} bytes left over, so it may belong to another .param")
    return replace(graph, nodes=tuple(nodes)), weights


def serialize(graph: Graph, weights: NetWeights, wanted: str | None) -> Iterator[bytes]:
    """The file, an array at a time, with tagged arrays in the wanted storage or their own."""
    watch = RoundingWatch()
    for node in graph.nodes:
        stored = dict(node.origin.storages) if isinstance(node.origin, Origin) else {}
        for spec in node.op.weights():
            array = np.asarray(weights[node.name][spec.name], np.float32)
            values = array.transpose(np.argsort(spec.order)).ravel()
            how = stored.get(spec.name, Storage(TAGS["fp32"] if spec.tagged else None))
            if wanted and spec.tagged and how.tag != TAGS[wanted]:
                how = Storage(TAGS[wanted])
            data, written = storage.encode(values, how)
            watch.see(node.name, values, written, how.sample)
            yield data
    watch.warn()
