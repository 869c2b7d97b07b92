"""Which weights of a file's subgraphs are one variable.

Subgraphs share a weight by pointing to one buffer. Converters also merge weights that only happen
to be equal, such as biases of zeros. So the uses of a buffer within its first subgraph stay
apart, and those of later subgraphs pair up with them by operator and order.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from jaxnn.core import Tie, WeightSpec
from jaxnn.core.ties import Key
from jaxnn.loaders.tflite.subgraph import Use

Uses = dict[Key, tuple[Use, WeightSpec]]


def ties(uses: Uses) -> tuple[Tie, ...]:
    groups: dict[Any, list[Key]] = {}
    for key, ((stored, *_), spec) in uses.items():
        t, sizes = stored.tensor, tuple(n for n in spec.stored_shape if n != 1)
        if stored.values.size:
            groups.setdefault((stored.buffer, sizes, t.dtype, t.scales, t.zero_points), []).append(
                key
            )
    borrowers: dict[Key, list[Key]] = {}
    for keys in groups.values():
        if len({uses[key][0].scope for key in keys}) > 1:
            for owner, key in _pairs(keys, uses):
                borrowers.setdefault(owner, []).append(key)
    return tuple(Tie(owner, uses[owner][1], tuple(keys)) for owner, keys in borrowers.items())


def _pairs(keys: list[Key], uses: Uses) -> Iterator[tuple[Key, Key]]:
    """The uses of one buffer that borrow a variable, each after its owner."""
    home, owners, seen = uses[keys[0]][0].scope, dict[str, list[Key]](), Counter[Any]()
    for key in keys:
        _, kind, scope = uses[key][0]
        if scope == home:
            owners.setdefault(kind, []).append(key)
        else:
            alike = owners.get(kind, keys[:1])
            yield alike[min(seen[kind, scope], len(alike) - 1)], key
            seen[kind, scope] += 1
