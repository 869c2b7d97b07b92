"""Damage for model files: to bytes, and to the tokens, words and fields that a format has."""

import re
import struct

import numpy as np

from jaxnn.ops.ncnn import LAYER_TYPES
from tests.litert import packed, schema, unpacked

EDGES = [0, 1, 2, 3, 4, 7, 255, 256, 65536, 2**31 - 1, -1, -2, -233, -234, -23300, -(2**31)]
TOKENS = [
    *(b"%d" % number for number in EDGES),
    *b'0.5 -0.0 1e-45 3e38 1e999 -inf nan 2.f 1,2 0.5,1 0, 2,1,1 , = " "" 99999999999'.split(),
    *b'"0w,-1" "*(0w,9c)" "pow(9,1e30)" "ij,jk->ik" "->" \xff\x00 \x1b[2J'.split(),
    b"",
]


def pick(rng, options):
    return options[rng.integers(len(options))]


def in_bytes(rng, data):
    start = rng.integers(len(data) + 1)
    end = start + rng.integers(1, 9)
    return pick(
        rng,
        [
            data[:start],
            data[:start] + data[end:],
            data[:end] + data[start:],
            data[:start] + rng.bytes(end - start) + data[end:],
            data[:start] + rng.bytes(1) + data[start + 1 :],
        ],
    )


def in_words(rng, data):
    start = 4 * rng.integers(len(data) // 4 + 1)
    nearby = int.from_bytes(data[start : start + 4], "little") + int(rng.integers(-4, 5))
    word = pick(rng, [pick(rng, EDGES), nearby])
    return data[:start] + struct.pack("<I", word % 2**32) + data[start + 4 :]


def in_tokens(rng, data):
    """Replaces a token, or part of one, with an odd one or with another of the file's."""
    parts = re.split(pick(rng, [rb"(\s+)", rb"([\s=,]+)"]), data)
    parts[2 * rng.integers(len(parts) // 2 + 1)] = pick(rng, pick(rng, [TOKENS, parts[::2]]))
    return b"".join(parts)


def in_lines(rng, data):
    lines = data.split(b"\n")
    one, other = rng.integers(len(lines), size=2)
    lines[one], lines[other] = lines[other], pick(rng, [lines[one], lines[other], b""])
    return b"\n".join(lines)


def in_layers(rng, data):
    """Gives a layer of a text .param another type, or another value for a parameter."""
    lines = data.rstrip().split(b"\n")
    kind, _, rest = lines[place := rng.integers(min(2, len(lines) - 1), len(lines))].partition(b" ")
    layer = LAYER_TYPES.get(kind.decode("latin-1"))
    if layer and layer.declared() and rng.integers(5):
        id = pick(rng, list(layer.declared().values())).id
        rest += b" %d=%s" % (id, pick(rng, TOKENS))
    else:
        kind = pick(rng, list(LAYER_TYPES)).encode()
    lines[place] = kind + b" " + rest
    return b"\n".join(lines)


def in_fields(rng, data):
    """Changes one field of a well-formed flatbuffer, which stays well formed."""
    model = unpacked(data)
    owner, name = pick(rng, list(_fields(model)))
    value = getattr(owner, name)
    if isinstance(value, list | np.ndarray) and len(value) and not rng.integers(3):
        changed = pick(
            rng, [value[:-1], value[1:], value[::-1], np.concatenate([value, value[:1]])]
        )
    elif isinstance(value, np.ndarray) and len(value):
        changed = value.copy()
        changed[rng.integers(len(value))] = np.array(_number(rng, value[0])).astype(value.dtype)
    elif isinstance(value, int | float):
        changed = _number(rng, value)
    else:
        changed = pick(rng, TOKENS) if isinstance(value, bytes) else None
    setattr(
        owner, name, list(changed) if isinstance(value, list) and changed is not None else changed
    )
    try:
        return packed(model)
    except TypeError:  # The number does not fit the field.
        return in_fields(rng, data)


def _number(rng, like):
    if isinstance(like, float | np.floating):
        return pick(rng, [0.0, -1.0, 1e-38, 3e38, np.inf, np.nan])
    return pick(rng, [pick(rng, EDGES), int(rng.integers(10)), int(rng.integers(160))])


def _fields(table):
    for name, value in vars(table).items():
        if value is not None:
            yield table, name
        for child in value if isinstance(value, list) else [value]:
            if type(child).__module__ == schema.__name__:
                yield from _fields(child)
