"""The dialect of each file format, and how a file's content or name picks one."""

from pathlib import Path

from jaxnn.core import Dialect
from jaxnn.errors import Error
from jaxnn.formats.ncnn import NCNN
from jaxnn.formats.tflite import TFLITE
from jaxnn.loaders.identify import Format, model_format

DIALECTS = NCNN, TFLITE


def by_content(file: Path) -> Dialect:
    return TFLITE if model_format(file) in (Format.TFLITE, Format.BUNDLE) else NCNN


def by_name(path: Path) -> Dialect:
    for dialect in DIALECTS:
        if path.name.lower().endswith(dialect.suffixes):
            return dialect
    *others, last = (suffix for dialect in DIALECTS for suffix in dialect.suffixes)
    raise Error(f"the name must end in {', '.join(others)} or {last}, to pick the format")
