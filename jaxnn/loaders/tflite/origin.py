"""What a TFLite file has besides its graph, kept in order to write it back."""

from dataclasses import dataclass, field
from typing import Any

Named = tuple[tuple[bytes, bytes], ...]


@dataclass(frozen=True)
class OperatorOrigin:
    version: int = 1
    options_type: int = 0
    options: tuple[tuple[str, Any], ...] = ()
    custom_options: bytes = b""


@dataclass(frozen=True)
class Signature:
    key: bytes
    aliases: tuple[tuple[str, bytes], ...]
    """For each blob, its name in the signature."""


@dataclass(frozen=True)
class ModelOrigin:
    description: bytes
    name: bytes
    signatures: tuple[Signature, ...]
    metadata: Named = field(repr=False)
    files: tuple[tuple[str, bytes], ...] = field(repr=False)
    """The labels and other files in the zip that follows the flatbuffer."""
    other_signatures: tuple[str, ...] = ()
    """The names of those that run other subgraphs than the first, which is the only one read."""
