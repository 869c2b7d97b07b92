"""How ncnn's files begin."""

import re
from pathlib import Path

NUMBER = 7767517
_AS_WORD = NUMBER.to_bytes(4, "little")

GRAPHS = {
    rb"\s*%d\s" % NUMBER: "an ncnn .param file",
    re.escape(_AS_WORD): "an ncnn .param.bin file",
}
NEAR_MISSES = {
    rb"\xff\xfe7\x00|\xfe\xff\x007": "UTF-16 text: save it as UTF-8",
    rb"\s*\d+\s+\d+\s+Input\s": (
        f"a .param from before ncnn's magic number: add a first line {NUMBER}, and write "
        "the parameters as id=value"
    ),
    rb"\x47\x6b\x30\x01|\x83\x8b\x34\x01|\x38\x4b\x0d\x00|\x56\xc0\x02\x00|\x00\x00\x00\x00": (
        "ncnn weights, it seems: give the .param first and the .bin second"
    ),
}


def is_binary(path: Path) -> bool:
    """Whether a graph is in the binary form, whatever its name says."""
    with path.open("rb") as file:
        return file.read(len(_AS_WORD)) == _AS_WORD
