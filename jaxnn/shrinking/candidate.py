"""One file that a search has measured."""

from dataclasses import dataclass, field
from typing import Any

from jaxnn.shrinking.judge import Comparison, limited
from jaxnn.shrinking.limits import Costs
from jaxnn.shrinking.recipes import Recipe


@dataclass(eq=False)
class Candidate:
    name: str
    recipe: Recipe = field(repr=False)
    costs: Costs
    comparison: Comparison
    missed: tuple[str, ...]

    @property
    def bytes(self) -> int:
        return self.costs.bytes

    @property
    def ms(self) -> float | None:
        return self.costs.ms

    @property
    def ram(self) -> int | None:
        return self.costs.ram

    @property
    def metric(self) -> float:
        return self.comparison.figures[limited(self.comparison.figures)[0]]

    @property
    def drop(self) -> float:
        return self.comparison.drop

    def as_json(self) -> dict[str, Any]:
        own = {"metric": self.metric, "drop": self.drop, "drop_margin": self.comparison.drop_margin}
        figures, costs = self.comparison.figures, self.costs._asdict()
        return {"name": self.name, **costs, **figures, **own, "missed": self.missed}


def amount(key: str, value: float | None) -> str:
    """One of the `Costs`, as it is shown."""
    return (
        "" if value is None else f"{value:,.3g}" if key == "ms" and value < 100 else f"{value:,.0f}"
    )
