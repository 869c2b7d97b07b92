"""How one array is stored in a `.bin`."""

import os
from dataclasses import dataclass, replace
from typing import BinaryIO, NamedTuple

import ml_dtypes
import numpy as np

from jaxnn.errors import Error
from jaxnn.loaders.rounding import sampled

TAGS = {"fp32": 0, "fp16": 0x01306B47, "bf16": 0x01348B83}
INT8 = 0x000D4B38
PACKED = -1
"""In place of a tag, for bare bytes that hold a few bits for each weight."""
BYTES = -2
"""In place of a tag, for bare int8."""
_TYPES: dict[int | None, np.dtype] = {
    None: np.dtype("<f4"),
    TAGS["fp32"]: np.dtype("<f4"),
    0x0002C056: np.dtype("<f4"),
    TAGS["fp16"]: np.dtype("<f2"),
    TAGS["bf16"]: np.dtype(ml_dtypes.bfloat16),
    INT8: np.dtype("i1"),
    PACKED: np.dtype("u1"),
    BYTES: np.dtype("i1"),
}
"""Any other tag announces a table of 256 floats, and a byte for each weight."""
_TABLE_BYTES = 256 * 4


@dataclass(frozen=True)
class Storage:
    """All that it takes to write an unchanged array back byte for byte."""

    tag: int | None
    """None for bare float32."""
    padding: bytes = b""
    table: bytes = b""
    codes: bytes = b""
    sample: bytes = b""
    """Some of the values, if they are rounded, by which saving judges what training has changed."""

    def decoded(self) -> np.ndarray:
        return np.frombuffer(self.table, "<f4")[np.frombuffer(self.codes, np.uint8)]

    @property
    def name(self) -> str:
        kind = _TYPES[self.tag].name if self.tag in _TYPES else "table"
        return kind.replace("bfloat", "bf").replace("float", "fp")


def remaining(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size - file.tell()


class Extent(NamedTuple):
    """Where an array lies in a file, after its tag."""

    tag: int | None
    start: int
    length: int
    """In bytes, without the padding."""


def locate(file: BinaryIO, count: int, *, tagged: bool, bare: int | None = None) -> Extent:
    """Passes over the next array, of which it reads only the tag. `bare` stands in for none."""

    def require(size: int) -> int:
        if size > remaining(file):
            raise Error(
                f"needs {size} more bytes, but the file has {remaining(file)}: "
                "it is cut short, or belongs to another .param"
            )
        return size

    tag = int.from_bytes(file.read(require(4)), "little") if tagged else bare
    length = count * _TYPES[tag].itemsize if tag in _TYPES else _TABLE_BYTES + count
    extent = Extent(tag, file.tell(), length)
    file.seek(require(length + -length % 4), os.SEEK_CUR)
    return extent


def read(file: BinaryIO, extent: Extent) -> tuple[np.ndarray, Storage]:
    """An array in its stored type."""
    tag, start, length = extent
    file.seek(start)
    data, padding = file.read(length), file.read(-length % 4)
    if tag in _TYPES:
        values = np.frombuffer(data, _TYPES[tag])
        sample = sampled(values).tobytes() if values.itemsize == 2 else b""
        return values, Storage(tag, padding, sample=sample)
    storage = Storage(tag, padding, table=data[:_TABLE_BYTES], codes=data[_TABLE_BYTES:])
    return (values := storage.decoded()), replace(storage, sample=sampled(values).tobytes())


def encode(values: np.ndarray, storage: Storage) -> tuple[bytes, np.ndarray]:
    """The bytes for a flat float32 array, and the values that they stand for."""
    if storage.table and storage.decoded().tobytes() != values.tobytes():
        storage = Storage(TAGS["fp16"])
    if storage.table:
        payload = storage.table + storage.codes
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            values = values.astype(_TYPES[storage.tag])
        payload = values.tobytes()
    tag = b"" if storage.tag is None or storage.tag < 0 else storage.tag.to_bytes(4, "little")
    missing = -len(payload) % 4
    return tag + payload + storage.padding.ljust(missing, b"\0")[:missing], values


def packed_size(shape: tuple[int, ...], bits: int) -> int:
    return shape[0] * -(-shape[1] * bits // 8)


def unpack(data: np.ndarray, shape: tuple[int, ...], bits: int) -> np.ndarray:
    """Signed numbers of a few bits, the lowest first. Each row starts with a new byte."""
    rows = np.unpackbits(data.reshape(shape[0], -1), 1, shape[1] * bits, "little")
    unsigned = np.packbits(rows.reshape(*shape, bits), -1, "little")[..., 0]
    return (unsigned << (8 - bits)).view(np.int8) >> (8 - bits)


def pack(integers: np.ndarray, bits: int) -> np.ndarray:
    elements = np.unpackbits(integers.astype(np.int8).view(np.uint8)[..., None], -1, bits, "little")
    return np.packbits(elements.reshape(len(integers), -1), 1, "little").ravel()
