"""The budget."""

import math
import numbers
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple, Self

from jaxnn.errors import Error, require

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) ?(?:([kmg])(i?))?(?:b|bytes)?", re.IGNORECASE)


class Costs(NamedTuple):
    """Of a saved file. What could not be measured is None."""

    bytes: int
    ms: float | None
    ram: int | None
    lacking: tuple[str, ...] = ()
    """The operators that the runtime for microcontrollers lacks."""


@dataclass(frozen=True)
class Limits:
    bytes: int | None = None
    ms: float | None = None
    ram: int | None = None
    drop: float | None = None

    @classmethod
    def of(cls, max_bytes: Any, max_ms: Any, max_ram: Any, max_drop: Any) -> Self:
        require(
            (max_bytes, max_ms, max_ram, max_drop) != (None,) * 4,
            "give a budget: any of `max_bytes=300K`, `max_ms=5`, `max_ram=256K` and `max_drop=1`",
        )
        return cls(
            _size("max_bytes", max_bytes),
            positive("max_ms", max_ms),
            _size("max_ram", max_ram),
            0.0 if max_drop == 0 else positive("max_drop", max_drop),
        )

    @property
    def on_costs(self) -> dict[str, float]:
        """Those that are given, by their names in `Costs`."""
        return {key: most for key in ("bytes", "ms", "ram") if (most := getattr(self, key))}

    def used(self, costs: Costs) -> dict[str, float]:
        """The share of each limit. A file that cannot run has no time or arena, and so misses."""
        amounts: Any = costs._replace(ram=None if costs.lacking else costs.ram)._asdict()
        return {key: (amounts[key] or math.inf) / most for key, most in self.on_costs.items()}

    def missed(self, costs: Costs, drop: float = 0.0) -> tuple[str, ...]:
        over = tuple(key for key, share in self.used(costs).items() if share > 1)
        return over + ("drop",) * (self.drop is not None and not drop <= self.drop + 1e-9)


def positive(name: str, value: Any) -> float | None:
    if value is not None and not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
        raise Error(f"`{name}=...` must be a number above 0, not {value!r}")
    return None if value is None else float(value)


def _size(name: str, value: Any) -> int | None:
    """
    >>> [_size("max_ram", x) for x in ("300K", "300 kB", "0.3M", 300000, "256KiB")]
    [300000, 300000, 300000, 300000, 262144]
    """
    if value is None:
        return None
    if match := _SIZE.fullmatch(str(value).strip()):
        unit = (1024 if match[3] else 1000) ** " kmg".index((match[2] or " ").lower())
        if (count := int(Decimal(match[1]) * unit)) > 0:
            return count
    raise Error(f"`{name}=...` must be a size such as 300K, 0.3M, 256KiB or 300000, not {value!r}")
