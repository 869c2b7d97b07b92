"""The `.bin`: each layer's arrays, one after another."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import jax
import numpy as np

from jaxnn.core import Graph, NetWeights, Node, Weights, WeightSpec
from jaxnn.errors import Error, located, quoted, warn
from jaxnn.layers.integer.int8 import LARGEST
from jaxnn.loaders.ncnn import storage
from jaxnn.loaders.ncnn.storage import BYTES, INT8, PACKED, TAGS, Extent, Storage
from jaxnn.loaders.ncnn.wiring import Origin
from jaxnn.loaders.rounding import Rounding
from jaxnn.ops.ncnn.custom import Custom
from jaxnn.ops.ncnn.int8 import Quantizable


def read(path: Path, graph: Graph) -> tuple[Graph, NetWeights]:
    """The weights, and a graph that remembers how they were stored."""
    weights: dict[str, dict[str, jax.Array]] = {}
    nodes = []
    with path.open("rb") as file:
        for node, extents in zip(graph.nodes, _extents(file, graph)):
            arrays, storages = {}, {}
            for spec, extent in extents:
                flat, storages[spec.name] = storage.read(file, extent)
                arrays[spec.name] = _shaped(flat, spec)
            for spec, _ in extents:
                weights.setdefault(node.name, {})[spec.name] = jax.device_put(_real(spec, arrays))
            assert isinstance(node.origin, Origin)
            origin, op = Origin(node.origin.name, tuple(storages.items())), node.op
            if isinstance(op, Quantizable) and any(map(_has_lowest_byte, arrays.values())):
                op = replace(op, symmetric=False)
            nodes.append(replace(node, op=op, origin=origin))
    return replace(graph, nodes=tuple(nodes)), weights


def _extents(file: BinaryIO, graph: Graph) -> list[list[tuple[WeightSpec, Extent]]]:
    """Where each layer's arrays lie. A file that does not fit is refused before any is read."""
    ops = (node.op for node in graph.nodes)
    unknown = dict.fromkeys(op.kind for op in ops if isinstance(op, Custom) and not op.definition)
    culprit = (
        f"the unknown layer type {quoted(unknown)} may have weights, which "
        "@jaxnn.register_layer(name, weights=...) declares"
    )

    def locate(node: Node, spec: WeightSpec) -> tuple[WeightSpec, Extent]:
        try:
            return spec, _extent(file, spec)
        except Error as error:
            hint = f"; {culprit}" if unknown else ""
            raise Error(f"the {spec.name} of {node} {error}{hint}") from None

    found = [[locate(node, spec) for spec in node.op.weights()] for node in graph.nodes]
    if (left := storage.remaining(file)) and unknown:
        raise Error(f"has {left} bytes left over: {culprit}")
    if left:
        warn(f"{file.name}: has {left} bytes left over, so it may belong to another .param")
    return found


def _extent(file: BinaryIO, spec: WeightSpec) -> Extent:
    if spec.quantization and spec.quantization.packed:
        size = storage.packed_size(spec.stored_shape, spec.quantization.bits)
        return storage.locate(file, size, tagged=False, bare=PACKED)
    if spec.in_bytes:
        return storage.locate(file, math.prod(spec.stored_shape), tagged=False, bare=BYTES)
    extent = storage.locate(file, math.prod(spec.stored_shape), tagged=spec.tagged)
    if extent.tag == INT8 and not spec.quantization:
        raise Error("is stored as int8, but the layer has no int8 scales: is it another .param's?")
    return extent


def _shaped(flat: np.ndarray, spec: WeightSpec) -> np.ndarray:
    if spec.quantization and spec.quantization.packed:
        flat = storage.unpack(flat, spec.stored_shape, spec.quantization.bits)
    return flat.reshape(spec.stored_shape).transpose(spec.order)


def _has_lowest_byte(array: np.ndarray) -> bool:
    return array.dtype == np.int8 and array.min() < -LARGEST


def _real(spec: WeightSpec, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    values = np.ascontiguousarray(arrays[spec.name], np.float32)
    if not spec.quantization or arrays[spec.name].dtype != np.int8:
        return values
    with np.errstate(all="ignore"):
        return values / spec.quantization.factor(arrays[spec.quantization.scale], spec.shape)


def _encode(
    spec: WeightSpec, weights: Weights, how: Storage | None
) -> tuple[bytes, np.ndarray, np.ndarray]:
    """The bytes of an array, the values that they stand for, and those that were meant."""
    array, order = np.asarray(weights[spec.name], np.float32), np.argsort(spec.order)
    values = array.transpose(order).ravel()
    if spec.in_bytes:
        integers = values.round().clip(-128, 127)
        return *storage.encode(integers, how or Storage(BYTES)), integers
    if not (quantization := spec.quantization):
        if not how or how.tag in (INT8, PACKED):
            how = Storage(TAGS["fp32"] if spec.tagged else None)
        return *storage.encode(values, how), values
    scale = np.asarray(weights[quantization.scale], np.float32)
    integers = quantization.integers(array, scale)
    if np.isnan(integers).any():
        raise Error("has NaN, which no integer stands for")
    if how and how.tag not in (INT8, PACKED):  # ncnn rounds a kernel of floats as it loads it.
        data, written = storage.encode(values, how)
        if np.array_equal(written, values) and integers.min() >= -LARGEST:
            return data, written, values
    tag, integers = PACKED if quantization.packed else INT8, integers.transpose(order)
    flat = storage.pack(integers, quantization.bits) if quantization.packed else integers.ravel()
    return storage.encode(flat, how if how and how.tag == tag else Storage(tag))[0], values, values


def serialize(graph: Graph, weights: NetWeights, wanted: str | None) -> Iterator[bytes]:
    """The file, an array at a time, with tagged arrays in the wanted storage or their own."""
    rounding = Rounding(is_asked_for=wanted is not None)
    for node in graph.nodes:
        stored = dict(node.origin.storages) if isinstance(node.origin, Origin) else {}
        for spec in node.op.weights():
            how = stored.get(spec.name)
            if (
                wanted
                and spec.tagged
                and not spec.quantization
                and not (how and how.tag == TAGS[wanted])
            ):
                how = Storage(TAGS[wanted])
            with located(f"the {spec.name} of {node}"):
                data, written, values = _encode(spec, weights[node.name], how)
                if how and not rounding.allows(node.name, values, written, how.sample):
                    data = _encode(spec, weights[node.name], None)[0]
            yield data
    rounding.report()


def storage_name(node: Node, spec: WeightSpec) -> str | None:
    """None where only a `.bin` could tell, and none was read."""
    how = dict(node.origin.storages).get(spec.name) if isinstance(node.origin, Origin) else None
    if spec.quantization and (not how or how.tag == PACKED):  # A .bin may have it in floats.
        return f"int{spec.quantization.bits}"
    if not spec.tagged:
        return "int8" if spec.in_bytes else "fp32"
    return how.name if how else None
