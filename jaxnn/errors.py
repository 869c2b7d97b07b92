"""How jaxnn reports trouble."""

import inspect
import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from enum import Enum
from pathlib import Path

_is_quiet = ContextVar("is_quiet", default=False)


class Error(Exception):
    """Something is wrong with a model file, a graph or an input."""


class Limit(Enum):
    """What a file may ask for: far above real models, and below what would exhaust a machine."""

    LAYERS = 100_000, "layers"
    BLOBS = 1_000_000, "blobs"
    GRAPH_BYTES = 2**26, "bytes of graph"
    LINES = 1_000_000, "lines"
    LINE_BYTES = 2**20, "bytes in a line"
    EXPRESSION_TERMS = 1000, "terms in an expression"
    CELLS = 2**31 - 1, "elements in a declared shape"
    AXIS = 2**24, "elements to resize, pad or step by along an axis"
    REFLECTIONS = 100, "reflections of an axis in its padding"
    RANDOM_WEIGHTS = 2**31, "weights to draw"
    TABLES = 1_000_000, "entries in a list"
    UNPACKED = 2**33, "numbers to unpack"
    EXPANSION = 256, "numbers to unpack for each byte of the file"
    UNZIPPED_BYTES = 2**31, "bytes to unzip"
    COMPRESSION = 100, "bytes to unzip for each byte of the file"
    LABEL_BYTES = 2**24, "bytes of labels"
    YAML_BYTES = 2**20, "bytes of YAML"
    UNROLLED = 4096, "steps to unroll"
    NESTING = 16, "levels of subgraphs"
    ITERATIONS = 2**24, "iterations of a counted loop"

    def __init__(self, most: int, unit: str) -> None:
        self.most, self.unit = most, unit

    def check(self, count: int) -> None:
        if count > self.most:
            raise Error(f"has {count:,} {self.unit}, but the limit is {self.most:,}")


@contextmanager
def located(where: object) -> Iterator[None]:
    """Starts the message of an `Error` raised inside with the file, line or layer concerned."""
    try:
        yield
    except Error as error:
        error.args = (f"{where}: {error}",)
        raise
    except OSError as error:
        raise Error(f"{where}: {error.strerror or error}") from error


@contextmanager
def quietly() -> Iterator[None]:
    """Drops the warnings and notes of work whose result is only compared, and not used."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def warn(message: str) -> None:
    """Warns at the line of the user's code that called into jaxnn."""
    if _is_quiet.get():
        return
    package = Path(__file__).parent
    level, frame = 1, inspect.currentframe()
    while frame and Path(frame.f_code.co_filename).is_relative_to(package):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def note(message: str) -> None:
    """Says what was found or chosen. The command line shows it, and Python's `logging` has it."""
    if not _is_quiet.get():
        logging.getLogger("jaxnn").info(message)


def quoted(names: Iterable[object], most: int = 8) -> str:
    """A list of names for a message, with control characters escaped.

    >>> quoted("abc", most=2)
    "'a', 'b' and 1 more"
    """
    items = [repr(name) for name in names]
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def printable(text: object) -> str:
    r"""Text from a file, with whatever could steer a terminal escaped.

    >>> print(printable("caf\u00e9\x1b[2J"))
    café\x1b[2J
    """
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def suggestion(name: object, known: Iterable[str]) -> str:
    """The end of a message about a name that may be misspelt."""
    close = get_close_matches(str(name), list(known))
    return f"; similar names: {quoted(close)}" if close else ""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Error(problem)
