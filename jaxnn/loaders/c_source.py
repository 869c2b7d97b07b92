"""What the formats share that can be written as C source."""

import re
from collections.abc import Iterator

_BYTES_IN_A_LINE = 16


def identifier(name: str) -> str:
    """
    >>> identifier("fire2/squeeze 1x1")
    'fire2_squeeze_1x1'
    """
    return re.sub(r"[^A-Za-z0-9]", "_", name)


def array(declaration: str, data: bytes) -> Iterator[str]:
    """The lines that define an array of bytes."""
    yield f"{declaration}[] = {{"
    for start in range(0, len(data), _BYTES_IN_A_LINE):
        yield "0x" + data[start : start + _BYTES_IN_A_LINE].hex(",").replace(",", ",0x") + ","
    yield "};" if data else "0};"
