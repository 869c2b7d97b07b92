"""What a TFLite file has besides its graph, kept in order to write it back, or made anew."""

import re
from dataclasses import dataclass, field
from typing import Any

import tflite

from jaxnn.loaders.tflite import schema
from jaxnn.ops.tflite.declaration import Operator

Named = tuple[tuple[bytes, bytes], ...]


@dataclass(frozen=True)
class OperatorOrigin:
    version: int = 1
    options_type: int = 0
    options: tuple[tuple[str, Any], ...] = ()
    custom_options: bytes = b""


@dataclass(frozen=True)
class Signature:
    key: bytes
    aliases: tuple[tuple[str, bytes], ...]
    """For each blob, its name in the signature."""


@dataclass(frozen=True)
class ModelOrigin:
    description: bytes
    name: bytes
    signatures: tuple[Signature, ...]
    metadata: Named = field(repr=False)
    files: tuple[tuple[str, bytes], ...] = field(repr=False)
    """The labels and other files in the zip that follows the flatbuffer."""


NEW_MODEL = ModelOrigin(b"Written by jaxnn", b"main", (Signature(b"serving_default", ()),), (), ())
_OPTION_TABLES = {"POOL_2D": "Pool2D", "REDUCE_|^SUM|MEAN": "Reducer", "L2_NORM": "L2Norm"}
"""By patterns of operators, the tables that are not named as the operator is."""


def new_operator(op: Operator) -> OperatorOrigin:
    """For one that no file had. Options that jaxnn does not use follow from its tensors."""
    stem = next(
        (x for pattern, x in _OPTION_TABLES.items() if re.search(pattern, op.kind)), op.kind
    )
    tables = {name.lower(): kind for kind, name in schema.names(tflite.BuiltinOptions).items()}
    kind = tables.get(f"{stem.replace('_', '').lower()}options", 0)
    values = {name: getattr(op, name) for name in op.options()}
    values |= dict.fromkeys(["num", "num_splits"], op.num_outputs) | {
        "values_count": len(op.operands)
    }
    values |= dict.fromkeys(["output_type", "out_type"], schema.TYPE_NUMBERS[op.out.dtype])
    if op.kind == "DEPTHWISE_CONV_2D":
        values["depth_multiplier"] = op.ins[1].shape[-1] // (op.ins[0].shape or op.ins[1].shape)[-1]
    known = schema.fields(schema.names(tflite.BuiltinOptions)[kind]) if kind else ()
    options = tuple((name, values[name]) for name in known if name in values)
    return OperatorOrigin(2 if op.kind == "BROADCAST_TO" else 1, kind, options, op.custom_options())
