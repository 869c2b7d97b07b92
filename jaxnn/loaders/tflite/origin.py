"""What a TFLite file has besides its graph, kept in order to write it back, or made anew."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxnn.core import Graph
from jaxnn.loaders.tflite import schema
from jaxnn.ops.tflite.control_flow import Literal
from jaxnn.ops.tflite.declaration import Operator

Named = tuple[tuple[bytes, bytes], ...]


@dataclass(frozen=True)
class OperatorOrigin:
    version: int = 1
    table: str | None = ""
    """The name of its table of options. It is None for one that is newer than the schema."""
    options: tuple[tuple[str, Any], ...] = ()
    custom_options: bytes = b""
    basis: Hashable = None
    """What the version goes with, as `versions.basis` gives it."""


@dataclass(frozen=True)
class ModelOrigin:
    description: bytes
    name: bytes
    metadata: Named = field(repr=False)
    files: tuple[tuple[str, bytes], ...] = field(repr=False)
    """The labels and other files in the zip that follows the flatbuffer."""
    subgraph: int = 0
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    """The blobs that the metadata describes."""
    tensors: tuple[str, ...] = field(default=(), repr=False, compare=False)
    """The keys of the subgraph's tensors, in the file's order."""
    layers: int = field(default=0, compare=False)
    """How many it was read with."""


NEW_MODEL = ModelOrigin(b"Written by jaxnn", b"main", (), ())
PLAN = b"OfflineMemoryAllocation"
"""The metadata that tell TFLite Micro where to put each tensor, by its index."""


def of(graph: Graph) -> ModelOrigin:
    return graph.origin if isinstance(graph.origin, ModelOrigin) else NEW_MODEL


def position(graph: Graph) -> int:
    """Among the subgraphs of its file."""
    return of(graph).subgraph


def blobs(graph: Graph) -> list[str]:
    """Those that have a tensor of their own, in the file's order, and then the new ones.

    Saving keeps that order, since TFLite Micro's plan of memory depends on it.
    """
    places = {name: index for index, name in enumerate(of(graph).tensors)}
    computed = (n for node in graph.nodes if not isinstance(node.op, Literal) for n in node.outputs)
    names = (name for name in (*graph.inputs, *computed) if not graph.tensor(name).variable)
    return sorted(names, key=lambda name: places.get(name, len(places)))


_OPTION_TABLES = {
    "POOL_2D": "Pool2D",
    "^REDUCE_(?!WINDOW)|^SUM|MEAN": "Reducer",
    "L2_NORM": "L2Norm",
    "CONV_3D": "Conv3D",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN",
}
"""By patterns of operators, the tables that are not named as the operator is."""
_ELEMENTS = {"boundaries": "float32", "composite_attributes": "uint8"}


def new_operator(op: Operator) -> OperatorOrigin:
    """For one that no file had. Options that jaxnn does not use follow from its tensors."""
    stem = next(
        (x for pattern, x in _OPTION_TABLES.items() if re.search(pattern, op.kind)), op.kind
    )
    tables = {
        name.lower(): name for union in schema.OPTION_UNIONS.values() for name in union.values()
    }
    table = tables.get(f"{stem.replace('_', '').lower()}options", "")
    values = {name: getattr(op, name) for name in op.options()}
    values |= dict.fromkeys(["num", "num_splits"], op.num_outputs) | {
        "values_count": len(op.operands)
    }
    if op.results:
        values |= dict.fromkeys(["output_type", "out_type"], schema.TYPE_NUMBERS[op.out.dtype])
    for name, _ in getattr(op, "subgraphs", ()):  # The writer numbers them.
        values[name] = schema.Vector("int32", b"") if name.endswith("indices") else 0
    for name, x in values.items():
        if isinstance(x, tuple):
            element = _ELEMENTS.get(name, "int64" if op.kind.startswith("STABLEHLO") else "int32")
            values[name] = schema.Vector(element, np.array(x, element).tobytes())
    if op.kind == "DEPTHWISE_CONV_2D":
        values["depth_multiplier"] = op.ins[1].shape[-1] // (op.ins[0].shape or op.ins[1].shape)[-1]
    known = schema.fields(table) if table else ()
    options = tuple((name, values[name]) for name in known if name in values)
    return OperatorOrigin(1, table, options, op.custom_options())
