"""Which candidates are tried, in which order, and when that is enough."""

import math
from collections.abc import Iterator, Mapping
from itertools import accumulate

import numpy as np

from jaxnn.core import Shape
from jaxnn.errors import Error, note
from jaxnn.pruning.budget import Measure
from jaxnn.shrinking.candidate import Candidate, amount
from jaxnn.shrinking.judge import limited
from jaxnn.shrinking.limits import Costs, Limits
from jaxnn.shrinking.recipes import (
    FLOATS,
    Distilled,
    Finish,
    Folded,
    Pruned,
    Quantized,
    Recipe,
    Resized,
    Trained,
    name,
)
from jaxnn.shrinking.workshop import Workshop
from jaxnn.training import deadline

_MEASURES: dict[str, Measure] = {"bytes": "weights", "ms": "flops", "ram": "memory"}
_AIMS = {"bytes": 0.995, "ms": 0.95, "ram": 1.0}
"""The share of each limit that a net may use before it is trained. Its time will vary."""
_MOST_TRAININGS, _MOST_SKETCHES = 4, 8
_FIRST_CUT, _FINEST_CUT = 0.4, 0.85
"""The share of the weights that a step keeps, on the way to the smallest file."""
_KEPT_ERRORS = 0.5, 0.9
"""The layers that make such a share of the squared error are tried in float."""
_SLIGHT = 1.0
"""In points: no greater drop is taken for noise, however few the examples are."""


class Search:
    """Its course follows from the measurements alone, so a ledger of those lets it resume.

    Attributes:
        candidates: By the content of their files.
        floors: The least costs that could be reached, where those are over a limit.
    """

    def __init__(self, shop: Workshop, limits: Limits) -> None:
        self._shop, self._limits, self._trainings = shop, limits, 0
        self.candidates: dict[str, Candidate] = {}
        self.floors: list[Costs] = []
        self.source = self._measured(())

    def run(self) -> None:
        self._tried((Folded(),))
        finished = self._with_each_finish(FLOATS)
        if not self._limits.on_costs:
            self._prune_while_it_holds()
        elif not self._is_settled():
            for finish in self._promising(finished):
                self._reach_limits(finish, finished[finish].costs)
            self._train_on()

    def fitting(self) -> list[Candidate]:
        """The best first: the most accurate, or the smallest if only the drop is limited."""
        found = [each for each in self.candidates.values() if not each.missed]
        by_drop = bool(self._limits.on_costs)
        return sorted(found, key=lambda x: (x.drop, x.bytes) if by_drop else (x.bytes, x.drop))

    def _is_settled(self, share: float = 1) -> bool:
        """Whether one that fits is as good as the source, within a share of the data's margin."""
        return bool(self._limits.on_costs) and any(_is_close(x, share) for x in self.fitting())

    # Measuring

    def _measured(self, recipe: Recipe) -> Candidate:
        shop = self._shop
        if (content := shop.content(recipe)) not in self.candidates:
            costs, own = shop.costs(recipe), shop.compared(recipe, shop.examples.choosing)
            found = Candidate(
                name(recipe), recipe, costs, own, self._limits.missed(costs, own.drop)
            )
            self.candidates[content], figure = found, limited(own.figures)[1]
            time = f"{amount('ms', costs.ms)} ms, " * bool(costs.ms)
            metric = f"{figure.title} {figure.format.format(found.metric)}"
            note(f"{found.name}: {costs.bytes:,} bytes, {time}{metric}")
        return self.candidates[content]

    def _tried(self, recipe: Recipe) -> Candidate | None:
        """A method that does not apply to the model is passed over."""
        deadline.check()
        try:
            if Trained() in recipe[-2:] or isinstance(recipe[-1], Quantized | Distilled):
                note(f"making: {name(recipe)}")
            return self._measured(recipe)
        except Error as error:
            note(f"{name(recipe)} is left out: {error}")
            return None

    def _sketched(self, recipe: Recipe, finish: Finish) -> Costs | None:
        deadline.check()
        if known := [x for x in self.candidates.values() if x.recipe == (*recipe, finish)]:
            return known[0].costs
        try:
            note(f"sizing up: {name((*recipe, finish))}")
            return self._shop.sketch(recipe, finish, timed=bool(self._limits.ms))
        except Error as error:
            note(f"{name((*recipe, finish))} is left out: {error}")
            return None

    # Fewer bits

    def _with_each_finish(self, base: Recipe) -> dict[Finish, Candidate]:
        found: dict[Finish, Candidate] = {}
        for finish in self._shop.finishes():
            if self._is_settled():
                break
            if self._may_beat_int8(finish, found.get(Quantized("int8"))) and (
                candidate := self._finished(base, finish)
            ):
                found[finish] = candidate
        return found

    def _may_beat_int8(self, finish: Finish, int8: Candidate | None) -> bool:
        if not int8 or not isinstance(finish, Quantized):
            return True
        if finish.scheme == "int4":
            return "bytes" in int8.missed or not self._limits.on_costs
        return not _is_close(int8) or "ms" in int8.missed

    def _finished(self, base: Recipe, finish: Finish) -> Candidate | None:
        """If it is the rounding that keeps it from being chosen, that is worked on."""
        found = self._tried(recipe := (*base, finish))
        if not (found and isinstance(finish, Quantized) and self._needs_work(found, base)):
            return found
        best = found
        for kept in self._worst_layers(recipe):
            other = self._tried((*base, Quantized(finish.scheme, kept)))
            if not other or self._limits.missed(other.costs):
                break
            best = min(best, other, key=lambda x: x.drop)
            if not self._needs_work(best, base):
                return found
        self._tried((*best.recipe, Distilled()))
        return found

    def _needs_work(self, found: Candidate, base: Recipe) -> bool:
        # This costs less than pruning, and so is worth a smaller gain.
        if self._limits.missed(found.costs) or self._is_settled(0.5):
            return False
        if not self._limits.on_costs and (
            not found.missed or found.bytes >= self.fitting()[0].bytes
        ):
            return False
        exact = self._shop.compared(base, self._shop.examples.choosing).drop
        # Training with the rounding gains a little even where that is not what lost.
        is_near = exact <= (self._limits.drop or math.inf) + found.comparison.drop_margin / 2
        return is_near and found.drop > exact

    def _worst_layers(self, recipe: Recipe) -> list[tuple[str, ...]]:
        try:
            layers = self._shop.sensitive(recipe)
        except Error as error:
            note(f"no layer is tried in float: {error}")
            return []
        sums = list(accumulate(error for _, error in layers))
        counts = {int(np.searchsorted(sums, share * sum(sums[-1:]))) + 1 for share in _KEPT_ERRORS}
        return [tuple(x for x, _ in layers[:n]) for n in sorted(counts) if n < len(layers)]

    # Fewer channels, and a smaller input

    def _excess(self, costs: Costs) -> dict[str, float]:
        """The factor by which it is over each limit that it misses, or may once it is trained."""
        shares = {key: share / _AIMS[key] for key, share in self._limits.used(costs).items()}
        return {key: share for key, share in shares.items() if share > 1}

    def _promising(self, finished: Mapping[Finish, Candidate]) -> list[Finish]:
        """Of those over a limit, the cheapest that costs little accuracy, and any cheaper still."""

        def use(finish: Finish) -> float:
            return max(self._limits.used(finished[finish].costs).values())

        def is_mild(own: Candidate) -> bool:
            return _is_close(own) or own.drop <= (self._limits.drop or 2 * _SLIGHT) / 2

        steps: list[Finish] = []  # Each is cheaper than the one before, by more than noise.
        for finish in finished:
            if 1 < use(finish) < 0.85 * min(map(use, steps), default=math.inf):
                steps.append(finish)
        mild = [n for n, finish in enumerate(steps) if is_mild(finished[finish])]
        return steps[max(mild, default=0) :]

    def _reach_limits(self, finish: Finish, costs: Costs) -> None:
        for size in self._sizes(finish, self._excess(costs)):
            base = (*FLOATS, Resized(size)) if size else FLOATS
            if self._is_settled() or self._trainings >= _MOST_TRAININGS:
                return
            if not (recipe := self._fitted(base, finish)):
                continue
            if recipe == base:
                self._finished(base, finish)
            if recipe != base or (self._shop.examples.labelled and not self._is_settled()):
                self._trained(recipe, finish)

    def _sizes(self, finish: Finish, excess: Mapping[str, float]) -> Iterator[Shape | None]:
        """One that meets the limits on time and RAM by itself, the source's, and one between."""
        over = max(excess.get("ms", 1), excess.get("ram", 1))
        sizes = self._shop.sizes() if over > 1 else []
        enough = len(sizes)
        for index, size in enumerate(sizes):
            if self._shop.area(size) * over < 1.2 or index == len(sizes) - 1:
                costs = self._sketched((*FLOATS, Resized(size)), finish)
                if costs and self._excess(costs).keys() <= {"bytes"}:
                    enough = index
                    break
        yield from sizes[enough : enough + 1]
        yield None
        between = [enough // 2] * (enough > 1) + [enough - 1] * (enough == len(sizes) > 0)
        yield from (sizes[index] for index in dict.fromkeys(between))

    def _fitted(self, base: Recipe, finish: Finish) -> Recipe | None:
        """With as little pruning as meets the limits, which needs no training to find."""
        if not (costs := self._sketched(base, finish)):
            return None
        if not self._excess(costs):
            return base
        floor = self._sketched((*base, Pruned(None)), finish) or costs
        if self._limits.missed(floor):
            self.floors.append(floor)
            return None
        shares: dict[Measure, float] = {}
        before: dict[str, tuple[float, float]] = {}
        for _ in range(_MOST_SKETCHES):
            for key, excess in self._excess(costs).items():
                share, power = shares.get(_MEASURES[key], 1.0), 1.0
                if key in before:  # A cost falls more slowly than the share, as a part is fixed.
                    slope = math.log(excess / before[key][1]) / math.log(share / before[key][0])
                    power = 1 / float(np.clip(slope, 0.25, 1))
                before[key] = share, excess
                shares[_MEASURES[key]] = float(f"{share / (1.01 * excess) ** power:.3g}")
            recipe = (*base, Pruned(tuple(sorted(shares.items()))))
            if not (costs := self._sketched(recipe, finish)):
                return None
            if not self._excess(costs):
                return recipe
        return None if self._limits.missed(costs) else recipe

    def _trained(self, recipe: Recipe, finish: Finish) -> None:
        self._trainings += 1
        found = self._finished(trained := (*recipe, Trained()), finish)
        has_grown = found and self._limits.missed(found.costs) and self._trainings < _MOST_TRAININGS
        if has_grown and (less := self._fitted(trained, finish)) and less != trained:
            self._finished(less, finish)
            if not self._is_settled():
                self._trained(less, finish)

    def _train_on(self) -> None:
        """The best of those that were trained gets as much again, if it is still short."""
        within = [x for x in self.candidates.values() if not self._limits.missed(x.costs)]
        trained = [x for x in within if Trained() in x.recipe]
        if trained and not self._is_settled() and self._trainings < _MOST_TRAININGS:
            recipe = min(trained, key=lambda x: x.drop).recipe
            end = max(n for n, step in enumerate(recipe) if step == Trained()) + 1
            self._trained(recipe[:end], _plain(recipe[end]))

    def _prune_while_it_holds(self) -> None:
        """Each step goes on from the last net that met the limit. After a miss, it is shorter."""
        base, share = FLOATS, _FIRST_CUT
        finishes = [_plain(x) for x in self.fitting()[0].recipe if isinstance(x, Finish)]
        finishes += [
            x for x in self._shop.finishes() if x == Quantized("int8") and x not in finishes
        ]
        while finishes and share < _FINEST_CUT and self._trainings < _MOST_TRAININGS:
            best, pruned = self.fitting()[0], (*base, Pruned((("weights", round(share, 2)),)))
            sketches = {x: self._sketched(pruned, x) for x in finishes}
            smaller = [
                x for x, costs in sketches.items() if costs and costs.bytes < 0.9 * best.bytes
            ]
            if not smaller:
                return
            self._trainings += 1
            for finish in smaller:
                self._finished((*pruned, Trained()), finish)
            if (found := self.fitting()[0]) is not best:
                base = (*pruned, Trained())
            if found is best or found.drop + found.comparison.drop_margin > (
                self._limits.drop or 0
            ):
                share **= 0.5


def _is_close(candidate: Candidate, share: float = 1) -> bool:
    return candidate.drop <= share * min(candidate.comparison.drop_margin, _SLIGHT)


def _plain(step: object) -> Finish:
    """Without the layers that were kept in float, which another net may not need to be."""
    assert isinstance(step, Finish)
    return Quantized(step.scheme) if isinstance(step, Quantized) else step
