"""Curves as SVG, and a confusion matrix as a shaded table."""

from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

import numpy as np

from jaxnn.tasks.cases import Chart
from jaxnn.tasks.reporting.markup import shortened, tag

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 408, 10, 250
_COLORS = "#3b82f6", "#f59e0b", "#10b981", "#ef4444", "#a855f7", "#06b6d4", "#ec4899", "#78716c"
_MOST_CLASSES = 24


def chart(content: Chart) -> Element:
    lines = [np.nan_to_num(np.array(each, float)) for each in content.lines.values()]
    xs, ys = (ticks(np.append(each, content.span)) for each in np.hstack(lines))

    def placed(values: object, marks: np.ndarray, *ends: int) -> np.ndarray:
        return np.interp(np.array(values), marks[[0, -1]], ends).round().astype(int)

    def parts() -> Iterator[Element]:
        for tick, x in zip(xs, placed(xs, xs, _LEFT, _RIGHT)):
            yield tag("path", d=f"M{x} {_TOP}V{_BOTTOM}", class_="grid")
            yield tag("text", f"{tick:g}", x=x, y=_BOTTOM + 16)
        for tick, y in zip(ys, placed(ys, ys, _BOTTOM, _TOP)):
            yield tag("path", d=f"M{_LEFT} {y}H{_RIGHT}", class_="grid")
            yield tag("text", f"{tick:g}", x=_LEFT - 6, y=y + 4, class_="end")
        yield tag("text", content.x, x=(_LEFT + _RIGHT) // 2, y=_BOTTOM + 34)
        yield tag("text", content.y, x=-(_TOP + _BOTTOM) // 2, y=12, transform="rotate(-90)")
        for (x, y), color in zip(lines, _COLORS):
            columns, firsts = np.unique(placed(x, xs, _LEFT, _RIGHT), return_index=True)
            rows = placed(y[firsts], ys, _BOTTOM, _TOP)
            steps = "".join(f"V{row}H{column}" for row, column in zip(rows, columns))
            yield tag("path", d=f"M{columns[0]} {rows[0]}{steps}", stroke=color)

    keys = (
        tag("li", shortened(name, 40), style=f"--color:{color}")
        for name, color in zip(content.lines, _COLORS)
    )
    plot = tag("svg", parts(), viewBox=f"0 0 {_RIGHT + 12} {_BOTTOM + 40}", role="img")
    return tag("figure", tag("figcaption", content.title), plot, tag("ul", keys, class_="legend"))


def ticks(values: np.ndarray) -> np.ndarray:
    """Round numbers that span the values.

    >>> ticks(np.array([-3, 14])).tolist()
    [-5.0, 0.0, 5.0, 10.0, 15.0]
    """
    low, high = values.min().round(5), values.max().round(5)
    high = high if high > low else low + 1
    steps = 10 ** np.floor(np.log10(high - low) - 1) * np.array([2, 5, 10, 20])
    step = steps[np.argmax((high - low) / steps <= 6)]
    return np.arange(np.floor(low / step), np.ceil(high / step) + 1) * step


def matrix(rows: Sequence[str], columns: Sequence[str], counts: object) -> Iterator[Element]:
    """Each cell is shaded by its share of the row. Of many classes, the most confused are shown."""
    table = np.array(counts)
    shown = list(range(len(columns)))
    yield tag("p", "Each row is a true class, and each column is what the model gave.")
    if len(columns) > _MOST_CLASSES:
        mistakes = table * (1 - np.eye(*table.shape, dtype=np.int8))
        largest = np.argsort(-mistakes, axis=None, kind="stable")[: _MOST_CLASSES**2]
        involved = np.column_stack(np.unravel_index(largest, table.shape)).ravel().tolist()
        shown = sorted(list(dict.fromkeys(involved))[:_MOST_CLASSES])
        yield tag("p", "Only the classes with the most mistakes are shown.")

    def cell(row: int, column: int) -> Element:
        if not (count := table[row, column]):
            return tag("td")
        shade = f"--share:{(count / table[row].sum()) ** 0.5:.2f}"
        return tag("td", f"{count:,}", style=shade, class_="right" if row == column else "wrong")

    head = tag("tr", tag("td"), (tag("th", tag("span", shortened(columns[n], 24))) for n in shown))
    body = (
        tag("tr", tag("th", shortened(rows[row], 24)), (cell(row, column) for column in shown))
        for row in shown
        if row < len(rows)
    )
    shaded = tag("table", tag("thead", head), tag("tbody", body), class_="matrix")
    yield tag("div", shaded, class_="scroll")
