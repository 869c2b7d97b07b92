"""A layer as the text and the binary form of a `.param` both have it."""

from dataclasses import dataclass

from jaxnn.errors import Error
from jaxnn.ops.ncnn.declaration import Params

ARRAY_ID = -23300
"""An array with id i is written under this number minus i."""
_IDS = range(32)


@dataclass(frozen=True)
class Line:
    kind: str
    name: bytes
    inputs: tuple[bytes, ...]
    outputs: tuple[bytes, ...]
    params: Params
    where: str = ""
    """Its place in the file, for messages."""


def checked_id(id: int) -> int:
    if id not in _IDS:
        raise Error(f"has the parameter id {id}, but ids run from 0 to {_IDS[-1]}")
    return id


def blob_slots(lines: list[Line]) -> list[bytes]:
    """The blobs in the order in which ncnn numbers them. Every output takes a new number."""
    slots: list[bytes] = []
    seen: set[bytes] = set()
    for line in lines:
        slots += [name for name in dict.fromkeys(line.inputs) if name not in seen]
        slots += line.outputs
        seen.update(line.inputs, line.outputs)
    return slots
