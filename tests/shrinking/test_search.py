"""The course of the search, on a workshop whose costs and drops are formulas."""

import math
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxnn.shrinking import verdict
from jaxnn.shrinking.judge import Comparison
from jaxnn.shrinking.limits import Costs, Limits
from jaxnn.shrinking.recipes import Distilled, Pruned, Quantized, Resized, Stored, Trained
from jaxnn.shrinking.search import Search

BITS = {"fp32": 32, "fp16": 16, "int8": 8, "int4": 4}


class Formulas:
    """A million weights, 10 ms and 400 kB. `losses` has the points that each method costs."""

    def __init__(self, held_out=lambda recipe: 0, **losses):
        self.losses = {"int8": 0.1, "int4": 4, "pruning": 0.3, "resizing": 4} | losses
        self.trained, self._held_out = set(), held_out
        part = SimpleNamespace(examples=range(1000))
        self.examples = SimpleNamespace(choosing=part, judging=SimpleNamespace(**vars(part)))
        self.examples.labelled = True

    content = staticmethod(repr)

    def finishes(self):
        return Stored("fp32"), Stored("fp16"), Quantized("int8"), Quantized("int4")

    def sizes(self):
        return [(n, n) for n in range(90, 20, -10)]

    def area(self, size):
        return math.prod(size) / 100**2

    def sensitive(self, recipe):
        return [("worst", 9), ("bad", 0.5), ("good", 0.5)]

    def _facts(self, recipe):
        share, area, kind, kept = 1, 1, "fp32", 0
        for step in recipe:
            if isinstance(step, Pruned):
                share *= min(dict(step.shares or {"": 0}).values())
            elif isinstance(step, Resized):
                area = self.area(step.size)
            elif isinstance(step, Stored):
                kind = step.storage
            elif isinstance(step, Quantized):
                kind, kept = step.scheme, len(step.kept)
        return max(share, 0.01), area, kind, kept

    def costs(self, recipe):
        share, area, kind, kept = self._facts(recipe)
        size = 5000 + share * (1e6 * BITS[kind] / 8 + kept * 1e5)
        ram = area * share**0.5 * (1e5 if "int" in kind else 4e5)
        return Costs(int(size), 0.2 + 9.8 * area * share**0.8, int(ram))

    def sketch(self, recipe, finish, timed):
        return self.costs((*recipe, finish))

    def compared(self, recipe, dataset):
        share, area, kind, kept = self._facts(recipe)
        self.trained |= {
            recipe[: n + 1] for n, x in enumerate(recipe) if x in (Trained(), Distilled())
        }
        drop = -math.log(share) * self.losses["pruning"] - math.log(area) * self.losses["resizing"]
        drop /= 1 + recipe.count(Trained())
        drop += self.losses.get(kind, 0) / (1 + 20 * kept + (Distilled() in recipe))
        drop += self._held_out(recipe) if dataset is self.examples.judging else 0
        return Comparison({"accuracy": 0.9 - drop / 100}, 0.01, drop, 0.3)


def searched(shop, **limits):
    search = Search(shop, budget := Limits(**limits))
    search.run()
    result = verdict.reached(search, shop, budget, [], True)
    if not result.chosen:
        raise verdict.NoFitError(verdict.reasons(search, result), result)
    return result


def test_nothing_dearer_is_tried_once_a_candidate_is_as_good_as_the_source():
    result = searched(shop := Formulas(), bytes=2_100_000)
    assert [x.name for x in result.candidates] == ["source", "folded", "fp32", "fp16"]
    assert result.chosen.name == "fp16"
    assert not shop.trained


def test_a_sensitive_layer_stays_in_float_if_there_is_room_for_it():
    assert searched(Formulas(int8=3), bytes=1_200_000).chosen.name == "int8 but 1 layer"
    assert "but" not in searched(Formulas(int8=3), bytes=1_050_000).chosen.name


def test_int4_and_pruning_are_each_chosen_where_they_lose_less():
    assert searched(Formulas(int4=0.2), bytes=600_000).chosen.name == "int4, distilled"
    evenly = Formulas(int4=0.9)  # It fits, but no one layer is to blame for its loss.
    evenly.sensitive = lambda recipe: []
    assert searched(evenly, bytes=1_000_000).chosen.name.endswith("trained, int8")
    chosen = searched(Formulas(), bytes=600_000).chosen
    assert chosen.name.endswith("of the weights, trained, int8, distilled")
    assert 570_000 < chosen.bytes <= 600_000


def test_a_smaller_input_and_pruning_are_each_chosen_where_they_lose_less():
    assert searched(Formulas(resizing=0.1), ms=5).chosen.name == "input 60x60, fp32"
    assert "FLOPs" in searched(Formulas(), ms=5).chosen.name


def test_with_a_drop_alone_it_goes_on_to_the_smallest():
    result = searched(Formulas(pruning=1.5), drop=1)
    assert result.chosen.bytes == min(x.bytes for x in result.candidates if x.drop <= 1) < 250_000
    assert any(x.bytes < result.chosen.bytes for x in result.candidates)


def test_an_impossible_budget_is_refused_without_training():
    with pytest.raises(
        verdict.NoFitError, match=r"all removed .* takes 10,000 bytes, over `max_by"
    ):
        searched(shop := Formulas(), bytes=4000)
    assert not shop.trained


def test_a_winner_that_the_held_out_examples_refute_gives_way():
    shop = Formulas(held_out=lambda recipe: 5 * (Trained() in recipe))
    result = searched(shop, drop=1)
    assert Trained() not in result.chosen.recipe
    assert ("drop on the held-out examples",) in [x.missed for x in result.candidates]


@pytest.mark.filterwarnings("ignore:on the held-out examples")
@given(
    size=st.none() | st.integers(20_000, 5_000_000),
    ms=st.none() | st.floats(0.5, 12),
    ram=st.none() | st.integers(5000, 500_000),
    losses=st.fixed_dictionaries(dict.fromkeys(["int8", "int4", "pruning"], st.floats(0, 5))),
)
def test_any_costs_that_can_be_reached_are_met_by_the_most_accurate(size, ms, ram, losses):
    result = searched(shop := Formulas(**losses), bytes=size, ms=ms, ram=ram or 10**6)
    assert not result.limits.missed(result.chosen.costs)
    assert result.chosen.drop == min(x.drop for x in result.candidates if not x.missed)
    assert sum(recipe[-1] == Trained() for recipe in shop.trained) <= 4
