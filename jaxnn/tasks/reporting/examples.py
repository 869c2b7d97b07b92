"""Which examples to show: likely wrong labels, the worst, and those on which two models differ."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

import numpy as np
import scipy

from jaxnn.tasks.cases import Case, Chart
from jaxnn.tasks.reporting import views
from jaxnn.tasks.reporting.markup import table, tag
from jaxnn.tasks.summary import Table

Cases = Mapping[Path, Case]
_MOST_SHOWN = 12
_SURE_QUANTILE = 0.25
"""A score is sure if it is as high as this quantile of the right answers' scores."""
_RELIABLE = 0.7
"""If fewer of its sure answers are right, a model tells nothing about the labels."""
_NARROWEST, _WIDEST = 190, 300


def mistakes(cases: Cases, root: Path) -> Iterator[Element]:
    suspects = suspects_among(cases)
    if suspects:
        yield tag("h3", f"Likely wrong labels: {len(suspects)}")
        reason = (
            "Here the model is as sure as for most of its right answers, and the label differs."
        )
        yield tag("p", f"{reason} Check each: the model may also be sure and wrong.")
        yield from _gallery(suspects, {"": cases}, root)
    elif any(np.size(case.scores) for case in cases.values()):
        yield tag("h3", "Likely wrong labels")
        yield tag("p", "None stands out. Only a model that is mostly right can show one.")
    doubted, seen = set(suspects), set(suspects[:_MOST_SHOWN])
    wrong = sorted(
        (path for path, case in cases.items() if case.error),
        key=lambda path: (-cases[path].error, path in doubted, -_surest_mistake(cases[path])),
    )
    yield tag("h3", "The worst examples")
    besides = " Those shown above are left out." if seen else ""
    yield tag("p", f"{len(wrong)} of {len(cases)} examples are not wholly right.{besides}")
    yield from _gallery([path for path in wrong if path not in seen], {"": cases}, root)


def suspects_among(cases: Cases) -> list[Path]:
    """Those with a sure answer that the label contradicts, the surest first."""
    scores, are_right = map(np.concatenate, zip(*map(_answers, cases.values())))
    if not are_right.any():
        return []
    sure = np.quantile(scores[are_right], _SURE_QUANTILE)
    if are_right[scores >= sure].mean() < _RELIABLE:
        return []
    doubts = {path: _surest_mistake(case) for path, case in cases.items()}
    return sorted((path for path in cases if doubts[path] >= sure), key=lambda path: -doubts[path])


def differences(pair: Mapping[str, Cases], root: Path) -> Iterator[Element]:
    (first, ours), (second, theirs) = pair.items()
    shared = [path for path in ours if path in theirs]
    leads = {path: float(theirs[path].error) - float(ours[path].error) for path in shared}
    order = sorted(shared, key=lambda path: -abs(leads[path]))
    wins = {
        name: [path for path in order if sign * leads[path] > 0]
        for name, sign in ((first, 1), (second, -1))
    }
    counts = list(map(len, wins.values()))
    chance = min(2 * scipy.special.bdtr(min(counts), sum(counts), 0.5), 1)
    yield tag(
        "p",
        f"Of {len(shared)} examples, {first} is better on {counts[0]} and {second} on {counts[1]}. "
        f"Equally good models give a split as uneven with a probability of {chance:.2g}.",
    )
    for name, paths in wins.items():
        if paths:
            yield tag("h3", f"Where {name} is better")
            yield from _gallery(paths, pair, root, _MOST_SHOWN // 2)


def charts(cases: Sequence[Case], error_name: str) -> Iterator[Chart]:
    """Those that need no knowledge of the task."""
    shares = np.arange(1, len(cases) + 1) / len(cases)
    if all(np.ndim(case.scores) == 0 for case in cases):
        scores, are_right = map(np.concatenate, zip(*map(_answers, cases)))
        order = np.argsort(scores, kind="stable")
        right = (are_right[order[::-1]].cumsum() / len(cases) / shares)[::-1]
        lines = {"kept": (scores[order], shares[::-1]), "right, of those": (scores[order], right)}
        yield Chart("Answers, by threshold", "threshold", "share", lines)
    errors = np.sort([float(case.error) for case in cases])[::-1]
    if len(np.unique(errors)) > 2:
        line = np.append(0, shares), np.append(errors[0], errors)
        yield Chart("Examples, from the worst", "share of examples", "", {error_name: line})


def _answers(case: Case) -> tuple[np.ndarray, np.ndarray]:
    scores = np.ravel(case.scores)
    are_right = not case.error if case.are_right is None else case.are_right
    return scores, np.broadcast_to(are_right, scores.shape)


def _surest_mistake(case: Case) -> float:
    scores, are_right = _answers(case)
    return scores[~are_right].astype(float).max(initial=-np.inf)


def _gallery(
    paths: Sequence[Path], models: Mapping[str, Cases], root: Path, most: int = _MOST_SHOWN
) -> Iterator[Element]:
    """A card for each of the first examples, and a list of the next."""
    cards = [
        _card(path, {name: x[path] for name, x in models.items()}, root) for path in paths[:most]
    ]
    widths = [
        np.clip([int(each.attrib["width"]) for each in card.iter("img")], _NARROWEST, _WIDEST)
        for card in cards
    ]
    if any(each.get("class") in ("right", "missed") for card in cards for each in card.iter("g")):
        keys = (tag("li", name, style=f"--color:{color}") for name, color in views.COLORS.items())
        yield tag("ul", keys, class_="legend")
    card = max((each.sum() for each in widths), default=0)
    panel = max((each.min() for each in widths), default=0)
    yield tag("div", cards, class_="cards", style=f"--width:{card}px;--panel:{panel - 20}px")
    if rest := paths[most:]:
        first = next(iter(models.values()))
        rows = [
            [_name(path, root), first[path].truth, *(x[path].answer for x in models.values())]
            for path in rest
        ]
        listing = table(Table(["file", "truth", *(name or "model" for name in models)], rows))
        yield tag("details", tag("summary", f"{len(rest)} more"), listing)


def _card(path: Path, cases: Mapping[str, Case], root: Path) -> Element:
    """A picture that is the same for all the models is shown once."""
    panels: dict[tuple[str, bytes], list[Element]] = {}
    owners = defaultdict(list)
    for name, case in cases.items():
        for caption, view in (case.views() if case.views else {"": path}).items():
            parts = views.shown(view)
            panels[key := (caption, b"".join(map(tostring, parts)))] = parts
            owners[key].append(name)
    figures = []
    for key, parts in panels.items():
        whose = f" of {owners[key][0]}" if len(owners[key]) < len(cases) else ""
        figures.append(tag("figure", parts, tag("figcaption", key[0] + whose)))
    lines = [tag("dt", "truth"), tag("dd", truth)] if (truth := case.truth) else []
    for name, case in cases.items():
        score = [tag("small", f"{case.scores:.3f}")] if np.ndim(case.scores) == 0 else []
        lines += tag("dt", name or "model"), tag("dd", case.answer, score)
    heading = tag("h4", _name(path, root))
    return tag("article", tag("div", figures, class_="panels"), tag("dl", lines), heading)


def _name(path: Path, root: Path) -> str:
    return str(path.relative_to(root) if path.is_relative_to(root) else path)
