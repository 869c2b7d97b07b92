"""The binary `.param.bin`: little-endian 32-bit words, without names or types."""

import itertools
import re
import struct

import numpy as np

from jaxnn.errors import Error, Limit, located
from jaxnn.loaders.ncnn import magic
from jaxnn.loaders.ncnn.line import ARRAY_ID, Line, blob_slots, checked_id
from jaxnn.ops.ncnn import LAYER_TYPES
from jaxnn.ops.ncnn.declaration import Complaint, Floats, Value

_STRING_ID = -23400
_END = -233
_CUSTOM_BIT = 256
_LEAST_WORDS = 4
"""A layer has its type, two counts and the end of its parameters."""
_NUMBER = re.compile(rb"0|[1-9][0-9]{0,5}")
_NAMES = {layer.index: name for name, layer in LAYER_TYPES.items()}


class _Words:
    def __init__(self, data: bytes) -> None:
        self.unread = np.frombuffer(data, "<i4", len(data) // 4)

    def take(self, count: int) -> np.ndarray:
        if not 0 <= count <= len(self.unread):
            raise Error("declares more than the file holds: is it cut short?")
        taken, self.unread = self.unread[:count], self.unread[count:]
        return taken

    def next(self) -> int:
        return int(self.take(1)[0])


def parse(data: bytes, complain: Complaint) -> list[Line]:
    words = _Words(data)
    _, layers, blobs = words.take(3).tolist()
    Limit.LAYERS.check(layers)
    Limit.BLOBS.check(blobs)
    if not 0 < layers <= len(words.unread) // _LEAST_WORDS:
        raise Error(f"declares {layers} layers in {len(data)} bytes: is it cut short?")
    lines: list[Line] = []
    seen: set[int] = set()
    for number in range(layers):
        with located(where := f"layer {number}"):
            index, num_inputs, num_outputs = words.take(3).tolist()
            inputs, outputs = words.take(num_inputs).tolist(), words.take(num_outputs).tolist()
            seen.update(inputs)
            for blob in outputs:
                if blob in seen:
                    raise Error(f"produces blob {blob}, which is already in use")
                seen.add(blob)
            if not all(0 <= blob < blobs for blob in inputs + outputs):
                raise Error(f"names a blob beyond the {blobs} that the file declares")
            custom = f"Custom{index ^ _CUSTOM_BIT}" if index & _CUSTOM_BIT else f"Type{index}"
            kind = _NAMES.get(index, custom)
            names = [tuple(b"%d" % blob for blob in side) for side in (inputs, outputs)]
            name = f"{kind}_{number}".encode()
            lines.append(Line(kind, name, names[0], names[1], _params(words, kind), where))
    if len(words.unread):
        complain(f"has data after its {layers} layers, which is ignored, as in ncnn")
    return lines


def _params(words: _Words, kind: str) -> dict[int, Value]:
    declared = LAYER_TYPES[kind].declared().values() if kind in LAYER_TYPES else ()
    is_float = {param.id: param.type in (float, Floats) for param in declared}
    params: dict[int, Value] = {}
    while (key := words.next()) != _END:
        if key <= _STRING_ID:
            length = words.next()
            text = words.take(-(-length // 4) if length >= 0 else length).tobytes()[:length]
            params[checked_id(_STRING_ID - key)] = text.decode(errors="surrogateescape")
            continue
        is_array = key <= ARRAY_ID
        id = checked_id(ARRAY_ID - key if is_array else key)
        bits = words.take(words.next() if is_array else 1)
        numbers = (bits.view("<f4") if is_float.get(id, _look_real(bits)) else bits).tolist()
        params[id] = tuple(numbers) if is_array else numbers[0]
    return params


def _look_real(bits: np.ndarray) -> bool:
    """For an undeclared id. Read as floats, everyday integers are subnormal or NaN."""
    exponents = bits >> 23 & 0xFF
    return bool((exponents > 0).any() and (exponents < 0xFF).all())


def blob_numbers(lines: list[Line], *, numbered: bool) -> dict[bytes, int]:
    """In a graph that was `numbered`, the names are what an application knows, and so they stay."""
    slots = blob_slots(lines)
    numbered = numbered or set(slots) == {b"%d" % number for number in range(len(slots))}
    kept = {name: int(name) for name in slots if numbered and _NUMBER.fullmatch(name)}
    unused = itertools.count(max(kept.values(), default=-1) + 1)
    return {name: kept[name] if name in kept else next(unused) for name in slots}


def serialize(lines: list[Line], *, numbered: bool = False) -> bytes:
    numbers, indices = blob_numbers(lines, numbered=numbered), type_indices(lines)
    chunks = [_pack(magic.NUMBER, len(lines), max(numbers.values(), default=-1) + 1)]
    for line in lines:
        blobs = (numbers[name] for name in line.inputs + line.outputs)
        chunks.append(_pack(indices[line.kind], len(line.inputs), len(line.outputs), *blobs))
        chunks += [_param(id, value) for id, value in line.params.items()]
        chunks.append(_pack(_END))
    return b"".join(chunks)


def type_indices(lines: list[Line]) -> dict[str, int]:
    """Custom types without a number are numbered in order of appearance, as ncnn2mem does."""
    indices = {name: index for index, name in _NAMES.items()}
    custom = [kind for kind in dict.fromkeys(line.kind for line in lines) if kind not in indices]
    for position, kind in enumerate(custom):
        numbered = re.fullmatch(r"(Custom|Type)(-?[0-9]{1,9})", kind)
        index = int(numbered[2]) if numbered else position
        indices[kind] = index if numbered and numbered[1] == "Type" else index | _CUSTOM_BIT
    return indices


def _param(id: int, value: Value) -> bytes:
    if isinstance(value, str):
        text = value.encode(errors="surrogateescape")
        return _pack(_STRING_ID - id, len(text)) + text + bytes(-len(text) % 4)
    if isinstance(value, tuple):
        return _pack(ARRAY_ID - id, len(value), *value)
    return _pack(id, value)


def _pack(*numbers: int | float) -> bytes:
    return b"".join(struct.pack("<f" if isinstance(x, float) else "<i", x) for x in numbers)
