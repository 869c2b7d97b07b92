"""How jaxnn reports trouble."""

import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path


class Error(Exception):
    """Something is wrong with a model file, a graph or an input."""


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


def warn(message: str) -> None:
    """Warns at the line of the user's code that called into jaxnn."""
    package = Path(__file__).parent
    level, frame = 1, inspect.currentframe()
    while frame and Path(frame.f_code.co_filename).is_relative_to(package):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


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
