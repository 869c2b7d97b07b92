"""What a file is, judged by its content."""

import codecs
import os
import re
from enum import Enum
from pathlib import Path

from jaxnn.errors import Error, quoted

NCNN_MAGIC = 7767517
_HEAD = 4096


class Format(Enum):
    NCNN_TEXT = "an ncnn .param file"
    NCNN_BINARY = "an ncnn .param.bin file"
    TFLITE = "a TFLite model"
    BUNDLE = "a zip archive"


_FORMATS = {
    rb"\s*%d\s" % NCNN_MAGIC: Format.NCNN_TEXT,
    re.escape(NCNN_MAGIC.to_bytes(4, "little")): Format.NCNN_BINARY,
    rb"....TFL3": Format.TFLITE,
    rb"(\0\0)?PK\x03\x04": Format.BUNDLE,
}
# These can stand in for a file of weights, too.
_STAND_INS = {
    rb"version https://git-lfs": "a Git LFS pointer: run `git lfs pull` to fetch the real file",
    rb"(?i)\s*<(!doctype html|html)": "an HTML page: download the raw file instead",
}
_OTHERS = {
    rb"\Z": "empty",
    rb"\xff\xfe7\x00|\xfe\xff\x007": "UTF-16 text: save it as UTF-8",
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]": "an ONNX model: convert it with pnnx",
    rb"\s*\d+\s+\d+\s+Input\s": (
        f"a .param from before ncnn's magic number: add a first line {NCNN_MAGIC}, and write "
        "the parameters as id=value"
    ),
    rb"\x47\x6b\x30\x01|\x83\x8b\x34\x01|\x38\x4b\x0d\x00|\x56\xc0\x02\x00|\x00\x00\x00\x00": (
        "ncnn weights, it seems: give the .param first and the .bin second"
    ),
}


def _match(path: Path, signatures: dict[bytes, object]) -> object:
    with path.open("rb") as file:
        head = file.read(_HEAD).removeprefix(codecs.BOM_UTF8)
    found = (what for pattern, what in signatures.items() if re.match(pattern, head, re.DOTALL))
    return next(found, None)


def model_format(path: Path) -> Format:
    """The format of a model file. Any other file is refused, with what it is."""
    found = _match(path, {**_FORMATS, **_STAND_INS, **_OTHERS})
    if isinstance(found, Format):
        return found
    raise Error(f"is {found or 'not a model: neither an ncnn .param nor a .tflite'}")


def check_weights(path: Path) -> None:
    """Refuses a file that is plainly not one of weights."""
    found = _match(path, {**_FORMATS, **_STAND_INS})
    if isinstance(found, Format):
        raise Error(f"is {found.value}, not weights: give the .param first and the .bin second")
    if found:
        raise Error(f"is {found}")


def is_model(path: Path) -> bool:
    """Of the zip archives, only MediaPipe's `.task` bundles count."""
    found = path.is_file() and os.access(path, os.R_OK) and _match(path, {**_FORMATS})
    return bool(found) and (found is not Format.BUNDLE or path.suffix == ".task")


def model_in(folder: Path) -> Path:
    """The one model in a folder."""
    files = [path for path in sorted(folder.iterdir()) if path.is_file()]
    # pnnx leaves its own graph beside ncnn's, and ncnn2mem a binary twin of the text.
    skipped = {path.with_name(path.name + ".bin") for path in files}
    skipped.update(folder.glob("*.pnnx.param"))
    models = [path for path in files if path not in skipped and is_model(path)]
    models = models or [path for path in files if path.suffix == ".param"]
    if len(models) != 1:
        found = f"several: {quoted(path.name for path in models)}" if models else "none"
        raise Error(f"should hold one model, but holds {found}")
    return models[0]
