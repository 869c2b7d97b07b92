"""Lists of class names, one on each line."""

from pathlib import Path

from jaxnn.errors import Error


def read_labels(path: Path) -> tuple[str, ...]:
    try:
        return parse_labels(path.read_text(encoding="utf-8-sig"))
    except UnicodeError:
        raise Error("is not UTF-8 text") from None


def parse_labels(text: str) -> tuple[str, ...]:
    return tuple(line.strip() for line in text.rstrip().split("\n"))
