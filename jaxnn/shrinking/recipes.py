"""A candidate is known by its recipe: the steps that make it of the source."""

import math
from dataclasses import dataclass

from jaxnn.core import Shape
from jaxnn.pruning.budget import Measure

_NOUNS: dict[Measure, str] = {"flops": "FLOPs", "weights": "weights", "memory": "blobs"}


@dataclass(frozen=True)
class Folded:
    in_floats: bool = False


@dataclass(frozen=True)
class Resized:
    size: Shape


@dataclass(frozen=True)
class Pruned:
    shares: tuple[tuple[Measure, float], ...] | None
    """With None, all that can go is removed, without any ranking."""


@dataclass(frozen=True)
class Trained:
    pass


@dataclass(frozen=True)
class Stored:
    storage: str


@dataclass(frozen=True)
class Quantized:
    scheme: str
    kept: tuple[str, ...] = ()
    is_rough: bool = False
    """Whether only its costs are wanted, so that it need not be calibrated well."""


@dataclass(frozen=True)
class Distilled:
    pass


Finish = Stored | Quantized
Recipe = tuple[Folded | Resized | Pruned | Trained | Finish | Distilled, ...]
FLOATS: Recipe = (Folded(in_floats=True),)


def rough(finish: Finish) -> Finish:
    return Quantized(finish.scheme, is_rough=True) if isinstance(finish, Quantized) else finish


def name(recipe: Recipe) -> str:
    """
    >>> half = Pruned((("weights", 0.5),))
    >>> name((*FLOATS, half, Trained(), half, Trained(), Quantized("int8", ("a",))))
    '25% of the weights, trained twice, int8 but 1 layer'
    """
    parts = [f"input {x.size[1]}x{x.size[0]}" for x in recipe if isinstance(x, Resized)]
    cuts = [x.shares for x in recipe if isinstance(x, Pruned)]
    parts += ["pruned all the way"] * (None in cuts)
    for measure, noun in _NOUNS.items():
        if (share := math.prod(dict(cut or ()).get(measure, 1) for cut in cuts)) < 1:
            parts.append(f"{100 * share:.3g}% of the {noun}")
    if count := recipe.count(Trained()):
        parts.append("trained" + {1: "", 2: " twice"}.get(count, f" {count} times"))
    for step in recipe:
        if isinstance(step, Stored):
            parts.append(step.storage)
        elif isinstance(step, Quantized):
            scheme = step.scheme if step.scheme.startswith("int") else f"int8 {step.scheme}"
            count = len(step.kept)
            parts.append(f"{scheme} but {count} layer{'s' * (count > 1)}" if count else scheme)
    parts += ["distilled"] * (Distilled() in recipe)
    return ", ".join(parts) or ("folded" if recipe else "source")
