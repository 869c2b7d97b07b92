"""What a file is, judged by its content."""

import codecs
import os
import re
from collections.abc import Mapping
from pathlib import Path

from jaxnn.core import Dialect
from jaxnn.errors import Error, quoted
from jaxnn.formats import dialects

_HEAD = 4096
# These can stand in for a file of weights, too.
_STAND_INS = {
    rb"version https://git-lfs": "a Git LFS pointer: run `git lfs pull` to fetch the real file",
    rb"(?i)\s*<(!doctype html|html)": "an HTML page: download the raw file instead",
}
_OTHERS = {rb"\Z": "empty"}


def _match(path: Path, *tables: Mapping[bytes, str]) -> str | None:
    """What the first pattern that fits the file's beginning stands for."""
    with path.open("rb") as file:
        head = file.read(_HEAD).removeprefix(codecs.BOM_UTF8)
    entries = (entry for table in tables for entry in table.items())
    return next((what for pattern, what in entries if re.match(pattern, head, re.DOTALL)), None)


def by_content(file: Path) -> Dialect:
    """The format of a model file. Any other file is refused, with what it is."""
    for dialect in dialects(file):
        if _match(file, dialect.magic):
            return dialect
    found = _match(file, _STAND_INS, _OTHERS, *(dialect.near_misses for dialect in dialects()))
    kinds = " nor ".join(next(iter(dialect.magic.values())) for dialect in dialects())
    raise Error(f"is {found or f'not a model: neither {kinds}'}")


def check_weights(path: Path, dialect: Dialect, *, is_given: bool) -> None:
    """Refuses a file that is plainly not one of weights."""
    rivals = dialects() if is_given else [dialect]  # Each takes a while to import.
    if found := _match(path, *(each.magic for each in rivals if each.is_model(path))):
        first, second = (file.suffix for file in dialect.files(Path(f"a{dialect.suffixes[0]}")))
        raise Error(f"is {found}, not weights: give the {first} first and the {second} second")
    if found := _match(path, _STAND_INS):
        raise Error(f"is {found}")


def is_model(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    return any(_match(path, each.magic) and each.is_model(path) for each in dialects(path))


def model_in(folder: Path) -> Path:
    """The one model in a folder."""
    files = [path for path in sorted(folder.iterdir()) if path.is_file()]
    skipped = {path for dialect in dialects() for path in dialect.by_products(files)}
    models = [path for path in files if path not in skipped and is_model(path)]
    # A file that only has a model's name is opened, so that the error says what it is.
    suffixes = [dialect.suffixes[0] for dialect in dialects()]
    models = models or [path for path in files if path.suffix in suffixes]
    if len(models) != 1:
        found = f"several: {quoted(path.name for path in models)}" if models else "none"
        raise Error(f"should hold one model, but holds {found}")
    return models[0]
