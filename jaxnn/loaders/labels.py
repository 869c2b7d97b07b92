"""Lists of class names, one on each line."""

import re
from pathlib import Path

from jaxnn.errors import Error, Limit


def labels_path(model: Path) -> Path:
    """Where the labels of just this model are: `tuned.labels.txt` for `tuned.param`."""
    name = re.sub(r"(?i)(\.param\.bin|\.[^.]*)?$", "", model.name, count=1)
    return model.with_name(f"{name}.labels.txt")


def read_labels(path: Path) -> tuple[str, ...]:
    Limit.LABEL_BYTES.check(path.stat().st_size)
    try:
        return parse_labels(path.read_text(encoding="utf-8-sig"))
    except UnicodeError:
        raise Error("is not UTF-8 text") from None


def parse_labels(text: str) -> tuple[str, ...]:
    return tuple(line.strip() for line in text.rstrip().split("\n"))
