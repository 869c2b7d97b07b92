"""The one list of formats. Outside a format's own folders, nothing else imports from those."""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from jaxnn.core import Dialect
from jaxnn.errors import Error

NAMES = "ncnn", "tflite", "onnx"


def dialects(likely: Path = Path()) -> Iterator[Dialect]:
    """Each is imported only when it is reached. The one that a file's suffix names comes first."""
    for name in sorted(NAMES, key=lambda name: likely.suffix.lower() != f".{name}"):
        yield getattr(import_module(f"{__name__}.{name}"), name.upper())


def by_name(path: Path) -> Dialect:
    for dialect in dialects(path):
        if path.name.lower().endswith(dialect.suffixes):
            return dialect
    *others, last = (suffix for dialect in dialects() for suffix in dialect.suffixes)
    raise Error(f"the name must end in {', '.join(others)} or {last}, to pick the format")
