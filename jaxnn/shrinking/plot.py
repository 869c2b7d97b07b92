"""The metric of the candidates against their size and their time, as SVG."""

from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element, tostring

import numpy as np

from jaxnn.shrinking.candidate import Candidate
from jaxnn.shrinking.judge import limited
from jaxnn.shrinking.limits import Limits
from jaxnn.tasks.reporting.charts import ticks
from jaxnn.tasks.reporting.markup import tag

_LEFT, _RIGHT, _TOP, _BOTTOM, _PANEL, _LINE = 64, 404, 16, 256, 420, 16
_GRID, _LIMIT, _FITS, _MISSES, _CHOSEN = "#e5e7eb", "#ef4444", "#3b82f6", "#9ca3af", "#10b981"
_AXES = {"bytes": ("kB", 1e3), "ms": ("ms", 1), "ram": ("kB of RAM", 1e3)}
_FAR = 10
"""A candidate that loses more points is drawn on the edge, so that the rest can be told apart."""


def svg(candidates: Sequence[Candidate], chosen: Candidate | None, limits: Limits) -> str:
    keys = [key for key in _AXES if getattr(candidates[0], key) and (key != "ram" or limits.ram)]
    panels = (
        tag("g", _panel(key, candidates, chosen, limits), transform=f"translate({n * _PANEL})")
        for n, key in enumerate(keys)
    )
    top = _BOTTOM + 4 * _LINE
    names = (
        tag("text", f"{n}: {x.name}{' (chosen)' * (x is chosen)}", x=_LEFT, y=top + n * _LINE)
        for n, x in enumerate(candidates)
    )
    width, height = len(keys) * _PANEL, top + len(candidates) * _LINE
    paper = tag("rect", width=width, height=height, fill="white")
    style = {"font-family": "sans-serif", "font-size": 12, "xmlns": "http://www.w3.org/2000/svg"}
    root = tag("svg", paper, panels, names, viewBox=f"0 0 {width} {height}", width=width, **style)
    return tostring(root, "unicode")


def _panel(
    key: str, candidates: Sequence[Candidate], chosen: Candidate | None, limits: Limits
) -> Iterator[Element]:
    (title, unit), source, most = _AXES[key], candidates[0], getattr(limits, key)
    figure = limited(source.comparison.figures)[1]
    worse = (figure.point or 1) * (1 if figure.lower_is_better else -1)
    floor = [] if limits.drop is None else [source.metric + worse * limits.drop]
    ys = ticks(np.array([*floor, *(x.metric for x in candidates if x.drop < _FAR or x is chosen)]))
    amounts = np.log10([x / unit for x in (most, *(getattr(x, key) for x in candidates)) if x])
    low, high = amounts.min() - 0.1, amounts.max() + 0.1

    def x_of(value: float) -> int:
        return round(np.interp(np.log10(value / unit), (low, high), (_LEFT, _RIGHT)))

    def y_of(value: float) -> int:
        return round(np.interp(value, ys[[0, -1]], (_BOTTOM, _TOP)))

    def text(content: str, x: int, y: int, anchor: str = "middle", **more: str) -> Element:
        return tag("text", content, x=x, y=y, **{"text-anchor": anchor}, **more)

    steps = (1, 2, 5) if high - low > 0.8 else (1, 1.5, 2, 3, 4, 5, 6, 8)
    for tick in np.outer(10.0 ** np.arange(np.floor(low), high), steps).ravel():
        if low <= np.log10(tick) <= high:
            yield tag("path", d=f"M{x_of(tick * unit)} {_TOP}V{_BOTTOM}", stroke=_GRID)
            yield text(f"{tick:,g}", x_of(tick * unit), _BOTTOM + _LINE + 4)
    for tick in ys:
        yield tag("path", d=f"M{_LEFT} {y_of(tick)}H{_RIGHT}", stroke=_GRID)
        yield text(figure.format.format(tick), _LEFT - 6, y_of(tick) + 4, "end")
    yield text(title, (_LEFT + _RIGHT) // 2, _BOTTOM + 2 * _LINE + 6)
    yield text(figure.title, -(_TOP + _BOTTOM) // 2, 14, transform="rotate(-90)")
    bounds = [f"M{_LEFT} {y_of(y)}H{_RIGHT}" for y in floor]
    bounds += [f"M{x_of(most)} {_TOP}V{_BOTTOM}"] if most else []
    yield tag("path", d="".join(bounds), stroke=_LIMIT, **{"stroke-dasharray": 4})
    for number, each in sorted(enumerate(candidates), key=lambda pair: pair[1] in (source, chosen)):
        if value := getattr(each, key):
            color = _CHOSEN if each is chosen else _MISSES if each.missed else _FITS
            x, y = x_of(value), y_of(each.metric)
            radius = 11 if each is chosen else 8
            yield tag("circle", cx=x, cy=y, r=radius, fill=color, stroke="white")
            yield text(str(number), x, y + 4, fill="white")
