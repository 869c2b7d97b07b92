"""What a search has measured. The same search then finds it there, and so resumes."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxnn.errors import located
from jaxnn.loaders.atomic import write_together

VERSION = 1


class Ledger:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "measured.json"
        self._entries: dict[str, Any] = {}
        with located(folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                stored = json.loads(self._path.read_bytes())
                self._entries = dict(stored["entries"]) if stored["version"] == VERSION else {}
            except (FileNotFoundError, ValueError, KeyError, TypeError):
                pass  # All of it can be measured again.

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: object, compute: Callable[[], Any]) -> Any:
        if (text := repr(key)) not in self._entries:
            self._entries[text] = json.loads(json.dumps(compute()))
            stored = json.dumps({"version": VERSION, "entries": self._entries})
            with located(self._path):
                write_together({self._path: [stored.encode()]})
        return self._entries[text]
