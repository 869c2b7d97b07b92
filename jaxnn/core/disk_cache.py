"""Compiled programs, and other results of tracing, that are kept between runs of a command.

JAX's own cache finds a program by its lowered text, and so saves none of the time of tracing.
"""

import dataclasses
import hashlib
import os
import pickle
import secrets
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jaxlib import xla_client

from jaxnn.core.graph import Graph
from jaxnn.layers import cpu

VERSION = 1
"""An entry is named by the digest of its key. It holds a checksum, and then a pickle."""
Result = TypeVar("Result")

_LIBRARIES = "flax", "jax", "jaxlib", "ml_dtypes", "numpy", "PIL"
_CHECKSUM_BYTES = 32
_places: list[tuple[Path, int]] = []
_of_graphs = WeakKeyDictionary[Graph, str]()


@contextmanager
def in_folder(folder: Path, most_bytes: int) -> Iterator[None]:
    """Only within this, in any thread, is anything kept. The folder must hold nothing else."""
    _places.append((folder, most_bytes))
    try:
        yield
    finally:
        _places.pop()


def cached(make: Callable[[], Result], *key: object) -> Result:
    """What `make` gives, which must follow from jaxnn's code and from the contents of the key.

    A graph in the key stands for what it computes, without its path and its description.
    """
    if not _places:
        return make()
    folder, most_bytes = _places[-1]
    try:
        path = folder / _digest(make.__qualname__, key, _environment())
    except (pickle.PicklingError, AttributeError, TypeError):  # It holds code, such as a lambda.
        return make()
    with suppress(Exception):  # Whatever is wrong with an entry, it is made again.
        return _read(path)
    result = make()
    with suppress(Exception):  # The disk may be full, and not every program can be serialised.
        _write(path, result)
        _evict(folder, most_bytes)
    return result


def compiled(
    function: Callable[..., Any], arguments: Sequence[Any], options: Mapping[str, Any], *key: object
) -> jax.stages.Compiled:
    """A program for the default device. The key must hold all that the function closes over."""
    named: Any = partial(function)
    # What comes from JAX's cache cannot be serialised again, and one of a new name never does.
    named.__name__ = function.__name__ + (secrets.token_hex(8) if _places else "")
    leaves, structure = jax.tree.flatten(arguments)
    types = str(structure), [repr(jax.typeof(x)) for x in leaves]
    return cached(
        lambda: jax.jit(named).lower(*arguments).compile(dict(options)),
        (function.__qualname__, key, types, options),
    )


def _read(path: Path) -> Any:
    content = path.read_bytes()
    if content[:_CHECKSUM_BYTES] != _checksum(path, payload := content[_CHECKSUM_BYTES:]):
        raise ValueError("damaged")
    os.utime(path)
    is_program, result = pickle.loads(payload)
    if not is_program:
        return result
    program, takes, gives = result
    return deserialize_and_load(program, takes, gives, execution_devices=jax.devices()[:1])


def _write(path: Path, result: Any) -> None:
    is_program = isinstance(result, jax.stages.Compiled)
    payload = pickle.dumps((is_program, serialize(result) if is_program else result))
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    path.write_bytes(_checksum(path, payload) + payload)


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _evict(folder: Path, room: int) -> None:
    """Those that were used last stay."""
    for path in sorted(folder.iterdir(), key=os.path.getmtime, reverse=True):
        if (room := room - path.stat().st_size) < 0:
            path.unlink()


def _environment() -> tuple[Any, ...]:
    """All that a result may depend on, besides its key."""
    libraries = [getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES]
    flags = sorted(item for item in os.environ.items() if item[0].startswith("XLA_"))
    # The topology has the processor's features, as in the key of JAX's own cache.
    machine = xla_client.get_topology_for_devices(jax.devices()).fingerprint()
    settings = repr(jax.config.values), cpu.in_use(), jax.devices()[0].client.platform_version
    return VERSION, _source(), sys.version, libraries, flags, machine, settings


@cache
def _source() -> str:
    return _digest([path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))])


class _ByValue(pickle.Pickler):
    """Equal contents give equal bytes, whatever has been computed from them or is shared."""

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, jax.Array):
            return tuple, (np.asarray(x), x.weak_type)
        if isinstance(x, Graph):
            if x not in _of_graphs:
                _of_graphs[x] = _digest(_fields(dataclasses.replace(x, source="", metadata=())))
            return Graph, (_of_graphs[x],)
        return (type(x), _fields(x)) if dataclasses.is_dataclass(type(x)) else NotImplemented


def _fields(x: Any) -> tuple[Any, ...]:
    return tuple(getattr(x, field.name) for field in dataclasses.fields(x))


def _digest(*parts: object) -> str:
    digest = hashlib.sha256()
    pickler = _ByValue(SimpleNamespace(write=digest.update), 5)
    pickler.fast = True
    pickler.dump(parts)
    return digest.hexdigest()
