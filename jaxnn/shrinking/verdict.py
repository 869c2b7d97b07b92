"""The end of a search: the winner on data that did not choose it, or why there is none."""

import math
from collections.abc import Iterator, Sequence

from jaxnn.errors import Error, quoted, require, warn
from jaxnn.shrinking.candidate import Candidate, amount
from jaxnn.shrinking.judge import Comparison
from jaxnn.shrinking.limits import Costs, Limits
from jaxnn.shrinking.result import Shrinking
from jaxnn.shrinking.search import Search
from jaxnn.shrinking.workshop import Workshop

_NEAREST, _RUINOUS = 3, 10
_UNITS = {"bytes": "bytes", "ms": "ms", "ram": "bytes of RAM"}


class NoFitError(Error):
    def __init__(self, message: str, result: Shrinking) -> None:
        super().__init__(message)
        self.result = result


def check_start(search: Search, shop: Workshop, limits: Limits) -> None:
    source, graph = search.source, shop.source.graph
    runtime = graph.dialect.runtime.name
    require(source.ms or not limits.ms, f"{graph.source}: {runtime} cannot run it, or time it")
    _warn_of_noise(source.comparison, shop, limits)


def reached(
    search: Search, shop: Workshop, limits: Limits, method: Sequence[str], is_complete: bool
) -> Shrinking:
    """The held-out data only refuse a candidate, and only one that they show to be over."""
    candidates, judging = list(search.candidates.values()), shop.examples.judging
    for best in search.fitting():
        own = shop.compared(best.recipe, judging)
        if limits.drop is not None and own.drop - own.drop_margin > limits.drop:
            best.missed = ("drop on the held-out examples",)
            continue
        if search.source.comparison.drop_margin <= (limits.drop or 0):
            _warn_of_noise(best.comparison, shop, limits)
        if own.drop > (_RUINOUS if limits.drop is None else limits.drop):
            within = "" if limits.drop is None else ", which is within noise of `max_drop=...`"
            warn(f"on the held-out examples, the chosen file loses {own.drop:.2f} points{within}")
        judged = len(judging.examples), shop.compared((), judging), own
        return Shrinking(candidates, best, limits, method, is_complete, judged)
    return Shrinking(candidates, None, limits, method, is_complete)


def _warn_of_noise(comparison: Comparison, shop: Workshop, limits: Limits) -> None:
    if limits.drop and (margin := comparison.drop_margin) > limits.drop:
        count = len(shop.examples.choosing.examples)
        warn(
            f"the validation set is too small to tell `max_drop={limits.drop:g}` from noise: "
            f"with {count:,} to choose on, a drop is uncertain by {margin:.2f} points"
        )


def reasons(search: Search, result: Shrinking) -> str:
    """For a search without a winner."""
    start = "no candidate fits" if result.is_complete else "the time was up before any fitted"
    return ". ".join([f"{start}, so no model is written", *_nearest(search, result.limits)])


def _nearest(search: Search, limits: Limits) -> Iterator[str]:
    def distance(costs: Costs, drop: float = 0) -> float:
        """The sum of the logarithms of the factors by which it misses."""
        shares = [*limits.used(costs).values()]
        shares += [] if limits.drop is None else [(drop + 1) / (limits.drop + 1)]
        return sum(math.log(share) for share in shares if share > 1)

    nearest = sorted(search.candidates.values(), key=lambda x: distance(x.costs, x.drop))
    yield "The nearest: " + "; ".join(
        f"'{each.name}' {_misses(each, limits)}" for each in nearest[:_NEAREST]
    )
    if search.floors and not any(limits.missed(x.costs) == () for x in nearest):
        floor = " and ".join(_over(min(search.floors, key=distance), limits))
        yield f"Even with all removed that can be, it {floor}"


def _misses(candidate: Candidate, limits: Limits) -> str:
    texts = list(_over(candidate.costs, limits))
    if "drop" in candidate.missed:
        texts.append(f"loses {candidate.drop:.2f} points, over `max_drop={limits.drop:g}`")
    return " and ".join(texts) or "loses too much on the held-out examples"


def _over(costs: Costs, limits: Limits) -> Iterator[str]:
    for key in limits.missed(costs):
        if key == "ram" and costs.lacking:
            yield f"has {quoted(costs.lacking, 3)}, which TFLite Micro lacks"
        else:
            own = amount(key, getattr(costs, key)) or "an unknown number of"
            yield f"takes {own} {_UNITS[key]}, over `max_{key}={getattr(limits, key):.12g}`"
