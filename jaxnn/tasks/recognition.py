"""What a model's outputs mean. This is the one place where that is inferred."""

from collections.abc import Callable

import numpy as np

from jaxnn.core import Graph
from jaxnn.errors import Error, quoted
from jaxnn.tasks.readings import selected
from jaxnn.tasks.readings.reading import Evidence, Outputs, Reading, Size
from jaxnn.tasks.task import TASKS

_TASK = "`describe(task=...)`"


def decoders() -> list[str]:
    return sorted({*selected.DECODERS, *(name for x in TASKS.values() for name in x.decoders)})


def check_task(asked: str | None) -> None:
    if asked not in (None, *(known := [*TASKS, *decoders()])):
        raise Error(f"the task must be one of {quoted(known, len(known))}, not {asked!r}")


def read(
    graph: Graph,
    outputs: Outputs,
    size: Size,
    asked: str | None,
    run: Callable[[np.ndarray], Outputs] | None = None,
) -> Reading:
    """`asked` is a task or a decoder. `run` gives the outputs for another photo."""
    check_task(asked)
    if asked == "arrays":
        return Reading("arrays", "that was asked for")
    evidence = Evidence(graph, outputs, size, run)
    found = list(selected.readings(evidence))
    if not found and all(y.size and np.isfinite(y).all() for y in outputs):
        families = dict.fromkeys(family for task in TASKS.values() for family in task.families)
        found = [each for family in families for each in family(evidence)]
    return choose(found, outputs, asked)


def choose(found: list[Reading], outputs: Outputs, asked: str | None) -> Reading:
    shapes = " and ".join(str(y.shape) for y in outputs)
    if not found and not asked:
        return Reading("arrays", f"no decoder fits the outputs {shapes}")
    if not (fitting := [each for each in found if asked in (None, each.task, each.decoder)]):
        others = " or ".join(dict.fromkeys([*_names(found), "arrays"]))
        raise Error(f"its outputs {shapes} do not fit the task {asked!r}: pass {_TASK} {others}")
    best = [each for each in fitting if each.likely] or fitting
    if asked in decoders():
        best = [each for each in best if each.task == "detect"] or best
    if len(best) > 1:
        names = " or ".join(_names(best))
        raise Error(f"its outputs {shapes} can be read as {names}: pass one of them as {_TASK}")
    return best[0]


def _names(readings: list[Reading]) -> list[str]:
    """What tells each from the others."""
    tasks = [each.task for each in readings]
    return [(each.decoder or "") if tasks.count(each.task) > 1 else each.task for each in readings]
