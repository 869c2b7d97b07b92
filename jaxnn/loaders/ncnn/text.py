"""The text `.param`."""

import codecs
import math
import re
from functools import partial

import numpy as np

from jaxnn.errors import Error, Limit, located
from jaxnn.loaders.ncnn import magic
from jaxnn.loaders.ncnn.line import ARRAY_ID, Line, blob_slots, checked_id
from jaxnn.ops.ncnn.declaration import Complaint, Value

_PAIR = re.compile(r'([-+]?\d{1,9})=("[^"]*"|\S+)(?:\s+|$)', re.ASCII)
_INTEGER = re.compile(r"[-+]?\d+", re.ASCII)
_REAL = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?f?|inf(inity)?)", re.ASCII | re.I)
_COMMA_HINT = "if its numbers have decimal commas, replace them with points"
_BINARY_HINT = "which a text .param cannot hold: save it as a .param.bin"
_LARGEST = 3.402823e38

_decode = partial(bytes.decode, errors="surrogateescape")
_encode = partial(str.encode, errors="surrogateescape")


def parse(data: bytes, complain: Complaint) -> list[Line]:
    Limit.LINES.check(max(data.count(b"\n"), data.count(b"\r")))
    rows = enumerate(data.removeprefix(codecs.BOM_UTF8).splitlines(), 1)
    _, *body = [(number, row) for number, row in rows if row.strip()]
    if any(row.startswith((b"pnnx.Input", b"pnnx.Output")) for _, row in body):
        raise Error("is pnnx's own graph: open the .ncnn.param that pnnx wrote beside it")
    header = body.pop(0)[1].split() if body else []
    if len(header) != 2:
        raise Error("needs the numbers of its layers and blobs after its first line")
    with located("the header"):
        layers, blobs = map(_count, header)
    Limit.LAYERS.check(layers)
    Limit.BLOBS.check(blobs)
    if not 0 < layers <= len(body):
        raise Error(f"declares {layers} layers, but has {len(body)}: is it cut short?")
    if len(body) > layers:
        complain(f"declares {layers} layers, so line {body[layers][0]} on is ignored, as in ncnn")
    lines = []
    for number, row in body[:layers]:
        with located(where := f"line {number}"):
            lines.append(_line(row, where, partial(_at, complain, where)))
    if (used := len(blob_slots(lines))) > blobs:
        Limit.BLOBS.check(used)
        complain(f"declares {blobs} blobs but has {used}, which ncnn refuses; save() corrects it")
    return lines


def _at(complain: Complaint, where: str, message: str) -> None:
    complain(f"{where}: {message}")


def _count(token: bytes) -> int:
    if not token.isdigit() or len(token) > 9:
        raise Error(f"has {_decode(token[:40])!r} where a count belongs")
    return int(token)


def _line(row: bytes, where: str, complain: Complaint) -> Line:
    Limit.LINE_BYTES.check(len(row))
    if len(head := row.split(None, 4)) < 4:
        raise Error("needs a type, a name, and the numbers of inputs and outputs")
    kind, name, inputs, outputs = _decode(head[0]), head[1], _count(head[2]), _count(head[3])
    count = inputs + outputs
    rest = b"".join(head[4:]).split(None, count)
    if len(rest) < count or any(re.fullmatch(rb"-?\d+=.*", blob) for blob in rest[:count]):
        raise Error(f"declares {inputs} inputs and {outputs} outputs, but names fewer")
    params = {}
    text, position = _decode(b"".join(rest[count:]).strip()), 0
    while position < len(text):
        if not (pair := _PAIR.match(text, position)):
            raise Error(f"has {text[position:].split(' ')[0][:40]!r} where an id=value belongs")
        id, counted, position = int(pair[1]), int(pair[1]) <= ARRAY_ID, pair.end()
        subject = repr(pair[0].strip()[:60])
        with located(subject):
            read = _counted_array if counted else _value
            value = read(pair[2], partial(_at, complain, subject))
            params[checked_id(ARRAY_ID - id if counted else id)] = value
    return Line(kind, name, tuple(rest[:inputs]), tuple(rest[inputs:count]), params, where)


def _value(text: str, complain: Complaint) -> Value:
    if text[0] == '"':
        if not text.endswith('"', 1):
            raise Error("lacks its closing quote")
        return text[1:-1]
    if text[0].isalpha() and not _REAL.fullmatch(text):
        return text
    numbers = [_number(item, complain) for item in text.removesuffix(",").split(",")]
    if "," not in text:
        return numbers[0]
    if isinstance(numbers[0], float):
        return tuple(map(float, numbers))
    if any(isinstance(number, float) for number in numbers):
        raise Error(f"has a float after an integer and a comma, which ncnn refuses; {_COMMA_HINT}")
    return tuple(numbers)


def _counted_array(text: str, complain: Complaint) -> Value:
    length, *numbers = (_number(item, complain) for item in text.split(","))
    if length != len(numbers):
        raise Error(f"declares {length} elements, but has {len(numbers)}; {_COMMA_HINT}")
    if len(set(map(type, numbers))) < 2:
        return tuple(numbers)
    # ncnn stores each element as written, and reads them all in the type of the last.
    types = {int: "i4", float: "f4"}
    read = tuple(np.array(x, types[type(x)]).view(types[type(numbers[-1])]).item() for x in numbers)
    complain(f"mixes integers and floats, so that it is read as {read}, as in ncnn")
    return read


def _number(text: str, complain: Complaint) -> int | float:
    if not _REAL.fullmatch(text):
        raise Error(f"has {text[:40]!r} where a number belongs")
    number = float(text if "i" in text.lower() else text.rstrip("fF"))
    if _INTEGER.fullmatch(text) and -(2**31) <= number < 2**31:
        return int(number)
    with np.errstate(over="ignore"):
        number = float(np.float32(number))
    if math.isinf(number):
        complain("is read as infinity, which ncnn does not do; save() writes the largest float")
    return number


def serialize(lines: list[Line]) -> bytes:
    rows = [b"%d" % magic.NUMBER, b"%d %d" % (len(lines), len(blob_slots(lines)))]
    for line in lines:
        head = b"%-24s %-24s" % (_encode(line.kind), line.name)
        counts = b"%d %d" % (len(line.inputs), len(line.outputs))
        with located(f"layer {_decode(line.name)!r}"):
            pairs = [_encode(_pair(id, value)) for id, value in line.params.items()]
        rows.append(b" ".join([head, counts, *line.inputs, *line.outputs, *pairs]))
    return b"\n".join(rows) + b"\n"


def _pair(id: int, value: Value) -> str:
    if isinstance(value, str):
        if re.search(r'["\r\n]', value):
            raise Error(f"has the string {value!r}, {_BINARY_HINT}")
        return f'{id}="{value}"'
    if isinstance(value, tuple):  # With its length, which every version of ncnn reads.
        return f"{ARRAY_ID - id}=" + ",".join(map(_spelling, (len(value), *value)))
    return f"{id}={_spelling(value)}"


def _spelling(number: int | float) -> str:
    """At most 15 characters and 9 decimals, which is all that older versions parse."""
    if isinstance(number, int):
        return str(int(number))
    if math.isnan(number):
        raise Error(f"has a parameter that is not a number, {_BINARY_HINT}")
    if math.isinf(number):
        number = math.copysign(_LARGEST, number)
    short = f"{number:e}"
    return short if np.float32(short) == np.float32(number) else f"{number:.8e}"
