"""What a search found, as a table and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jaxnn.errors import quoted
from jaxnn.inspection import tables
from jaxnn.shrinking import plot
from jaxnn.shrinking.candidate import Candidate, amount
from jaxnn.shrinking.judge import Comparison, limited, shown
from jaxnn.shrinking.limits import Limits


@dataclass(frozen=True, repr=False)
class Shrinking:
    """What `jaxnn.shrink` tried. It prints as a table, and a notebook also shows the plot.

    Attributes:
        candidates: The source first. Each has a `name`, `bytes`, `ms`, `ram`, its `metric`, its
            `drop` in points, and as `missed` the limits that it does not meet.
        chosen: The candidate that was written.
        is_complete: Whether the search ended before its time was up.
    """

    candidates: Sequence[Candidate]
    chosen: Candidate | None
    limits: Limits
    method: Sequence[str]
    """How the figures were measured."""
    is_complete: bool
    judged: tuple[int, Comparison, Comparison] | None = None
    """The number of examples that did not choose, and the source and the winner on those."""

    def as_json(self) -> list[dict[str, Any]]:
        rows = [{**each.as_json(), "chosen": each is self.chosen} for each in self.candidates]
        if self.chosen and self.judged:
            count, source, own = self.judged
            errors = {key: x for key, x in own._asdict().items() if key != "figures"}
            held_out = {"examples": count, **own.figures, **errors, "source": source.figures}
            rows[self.candidates.index(self.chosen)]["held_out"] = held_out
        return rows

    def plot(self) -> str:
        """The metric against the size and the time, as SVG."""
        return plot.svg(self.candidates, self.chosen, self.limits)

    def _rows(self) -> Iterator[tables.Row]:
        figures = shown(self.candidates[0].comparison.figures)
        titles = [figure.title for figure in figures.values()]
        yield "", "candidate", "bytes", "ms", "RAM", *titles, "drop, points", "misses"
        for number, each in enumerate(self.candidates):
            own = each.comparison
            yield (
                f"{'* ' * (each is self.chosen)}{number}",
                each.name,
                *(amount(key, getattr(each, key)) for key in ("bytes", "ms", "ram")),
                *(figure.format.format(own.figures[key]) for key, figure in figures.items()),
                _points(own) if number else "",
                ", ".join(each.missed),
            )

    def _remarks(self) -> Iterator[str]:
        yield from self.method
        if self.limits.ram and (lacking := self.candidates[0].costs.lacking):
            yield f"For the source, TFLite Micro lacks {quoted(lacking)}."
        if self.chosen and self.judged:
            count, source, own = self.judged
            key, figure = limited(own.figures)
            value, margin, before = map(
                figure.format.format, (own.figures[key], own.margin, source.figures[key])
            )
            yield (
                f"* Chosen: {self.chosen.name}. On {count:,} examples that did not choose it, its "
                f"{figure.title} is {value} ± {margin} and the source's {before}: the drop is "
                f"{_points(own)} points."
            )

    def __repr__(self) -> str:
        rows = list(self._rows())
        table = tables.as_text(rows, {*range(len(rows[0]) - 1)} - {1})
        return "\n".join([table, "", *self._remarks()])

    def _repr_html_(self) -> str:
        header, *rows = self._rows()
        table = tables.as_html(rows, {*range(len(header) - 1)} - {1}, header)
        return table + tables.as_html([("", line) for line in self._remarks()]) + self.plot()


def _points(comparison: Comparison) -> str:
    return f"{round(comparison.drop, 2) + 0:.2f} ± {comparison.drop_margin:.2f}"
