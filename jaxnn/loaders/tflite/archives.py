"""The zips around models and after them, read without trusting the sizes that they declare."""

import io
import zipfile
from collections.abc import Mapping

from jaxnn.errors import Error, Limit

_SLACK = 2**20
"""So few bytes may compress by any factor."""


class Unzipper:
    """For one file. Archives within it draw on the same allowance."""

    def __init__(self, size: int) -> None:
        self._size, self._unpacked = size, 0

    def files(self, data: bytes) -> dict[str, bytes]:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entries = archive.infolist()
            self._unpacked += sum(entry.file_size for entry in entries)
            Limit.UNZIPPED_BYTES.check(self._unpacked)
            Limit.COMPRESSION.check((self._unpacked - _SLACK) // self._size)
            return {entry.filename: _content(archive, entry) for entry in entries}


def _content(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    # Python stops unpacking at a size only for these methods, and only if `read` is given one.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise Error(f"holds {entry.filename!r}, which is neither stored nor deflated")
    with archive.open(entry) as file:
        return file.read(entry.file_size)


def appended_to(model: bytes) -> dict[str, bytes]:
    """The files in the zip at the end of a model, if there is one."""
    return Unzipper(len(model)).files(model) if zipfile.is_zipfile(io.BytesIO(model)) else {}


def append(model: bytes, files: Mapping[str, bytes]) -> bytes:
    result = io.BytesIO(model)
    result.seek(0, io.SEEK_END)  # The mode "a" would overwrite what looks like a zip in the model.
    with zipfile.ZipFile(result, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return result.getvalue()
