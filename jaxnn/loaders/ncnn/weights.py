"""The `.bin`: each layer's arrays, one after another."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import jax
import numpy as np

from jaxnn.errors import Error, located, quoted, warn
from jaxnn.graph import Graph
from jaxnn.layers.int8 import LARGEST
from jaxnn.loaders.ncnn import storage
from jaxnn.loaders.ncnn.storage import INT8, PACKED, TAGS, Storage
from jaxnn.loaders.ncnn.wiring import Origin
from jaxnn.loaders.rounding import RoundingWatch
from jaxnn.op import NetWeights, Weights, WeightSpec
from jaxnn.ops.ncnn.custom import Custom
from jaxnn.ops.ncnn.int8 import Quantizable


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
            arrays, storages = {}, {}
            for spec in node.op.weights():
                try:
                    arrays[spec.name], storages[spec.name] = _read_array(file, spec)
                except Error as error:
                    hint = f"; {culprit}" if unknown else ""
                    raise Error(f"the {spec.name} of {node} {error}{hint}") from None
            for spec in node.op.weights():
                weights.setdefault(node.name, {})[spec.name] = jax.device_put(_real(spec, arrays))
            assert isinstance(node.origin, Origin)
            origin, op = Origin(node.origin.name, tuple(storages.items())), node.op
            if isinstance(op, Quantizable) and any(map(_has_lowest_byte, arrays.values())):
                op = replace(op, symmetric=False)
            nodes.append(replace(node, op=op, origin=origin))
        left = storage.remaining(file)
    if left and unknown:
        raise Error(f"has {left} bytes left over: {culprit}")
    if left:
        warn(f"{path}: has {left} bytes left over, so it may belong to another .param")
    return replace(graph, nodes=tuple(nodes)), weights


def _read_array(file: BinaryIO, spec: WeightSpec) -> tuple[np.ndarray, Storage]:
    if spec.grid and spec.grid.packed:
        size = storage.packed_size(spec.stored_shape, spec.grid.bits)
        data, how = storage.read(file, size, tagged=False, packed=True)
        return storage.unpack(data, spec.stored_shape, spec.grid.bits).transpose(spec.order), how
    flat, how = storage.read(file, math.prod(spec.stored_shape), tagged=spec.tagged)
    if how.tag == INT8 and not spec.grid:
        raise Error("is stored as int8, but the layer has no int8 scales: is it another .param's?")
    return flat.reshape(spec.stored_shape).transpose(spec.order), how


def _has_lowest_byte(array: np.ndarray) -> bool:
    return array.dtype == np.int8 and array.min() < -LARGEST


def _real(spec: WeightSpec, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    values = np.ascontiguousarray(arrays[spec.name], np.float32)
    if not spec.grid or arrays[spec.name].dtype != np.int8:
        return values
    with np.errstate(all="ignore"):
        return values / spec.grid.factor(arrays[spec.grid.scale], spec.shape)


def _encode(
    spec: WeightSpec, weights: Weights, how: Storage | None
) -> tuple[bytes, np.ndarray, np.ndarray]:
    """The bytes of an array, the values that they stand for, and those that were meant."""
    array, order = np.asarray(weights[spec.name], np.float32), np.argsort(spec.order)
    values = array.transpose(order).ravel()
    if not (grid := spec.grid):
        if not how or how.tag in (INT8, PACKED):
            how = Storage(TAGS["fp32"] if spec.tagged else None)
        return *storage.encode(values, how), values
    scale = np.asarray(weights[grid.scale], np.float32)
    steps = grid.steps(array, scale)
    if np.isnan(steps).any():
        raise Error("has NaN, which no integer stands for")
    if how and how.tag not in (INT8, PACKED):  # ncnn rounds a kernel of floats as it loads it.
        data, written = storage.encode(values, how)
        if np.array_equal(written, values) and steps.min() >= -LARGEST:
            return data, written, values
    tag, steps = PACKED if grid.packed else INT8, steps.transpose(order)
    flat = storage.pack(steps, grid.bits) if grid.packed else steps.ravel()
    return storage.encode(flat, how if how and how.tag == tag else Storage(tag))[0], values, values


def serialize(graph: Graph, weights: NetWeights, wanted: str | None) -> Iterator[bytes]:
    """The file, an array at a time, with tagged arrays in the wanted storage or their own."""
    watch = RoundingWatch()
    for node in graph.nodes:
        stored = dict(node.origin.storages) if isinstance(node.origin, Origin) else {}
        for spec in node.op.weights():
            how = stored.get(spec.name)
            if wanted and spec.tagged and not spec.grid and not (how and how.tag == TAGS[wanted]):
                how = Storage(TAGS[wanted])
            with located(f"the {spec.name} of {node}"):
                data, written, values = _encode(spec, weights[node.name], how)
            watch.see(node.name, values, written, how.sample if how and not spec.grid else b"")
            yield data
    watch.warn()
