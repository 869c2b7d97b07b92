"""Makes the file of a recipe with the other passes, and measures that file."""

import hashlib
import math
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxnn.core import Shape, calling
from jaxnn.data.datasets.dataset import Dataset
from jaxnn.data.kinds import PHOTOS
from jaxnn.errors import Error, quietly
from jaxnn.files import contents, load
from jaxnn.loaders.atomic import write_together
from jaxnn.net import Net, derive, unpack
from jaxnn.pruning.optimize import optimize
from jaxnn.pruning.prune import MOST_SAMPLES, Pruner, prepared
from jaxnn.quantization.quantize import checked_options, quantize
from jaxnn.quantization.sensitivity import layer_losses
from jaxnn.shrinking import recipes
from jaxnn.shrinking.examples import Examples
from jaxnn.shrinking.judge import Comparison, Judge, compare
from jaxnn.shrinking.ledger import Ledger
from jaxnn.shrinking.limits import Costs
from jaxnn.shrinking.recipes import (
    FLOATS,
    Distilled,
    Finish,
    Folded,
    Pruned,
    Quantized,
    Recipe,
    Resized,
    Stored,
    Trained,
)
from jaxnn.shrinking.timing import Fed, milliseconds
from jaxnn.tasks.finetuning import students_plan, teachers_plan
from jaxnn.tasks.finetuning.classes import declaring
from jaxnn.tasks.finetuning.plan import DIGEST_LENGTH, Settings, digest
from jaxnn.tasks.finetuning.recovery import distilled
from jaxnn.tasks.prediction import Predictor
from jaxnn.tasks.runtime import summary_for, whole_feeds
from jaxnn.tasks.samples import Samples
from jaxnn.training import deadline

_OF_ONE_SIZE = "image", "arrays"
_SCHEMES = "int8", "dynamic", "weights", "int4"
_CALIBRATION, _ROUGH, _LOSSES, _VALIDATION = 256, 2, 8, 1000
"""How many samples each takes."""
_FEWEST_SEEN, _MOST_SEEN, _FLOPS = 5000, 60_000, 1e13
"""By default, a training sees no more examples than take so many FLOPs in the source."""
_EPOCHS = 10
"""Of distilling without labels."""


@dataclass
class Workshop:
    """All that it makes and measures stays in `folder`.

    Attributes:
        file_name: The output's, since a file's size may depend on it.
        flops: Those of the source, for one sample.
    """

    source: Net
    data: Path
    examples: Examples
    judge: Judge
    settings: Settings
    io_type: str
    flops: int
    folder: Path
    file_name: str
    may_resize: bool = True

    def __post_init__(self) -> None:
        self.ledger = Ledger(self.folder)
        self.net, self._pruner = lru_cache(8)(self._net), lru_cache(1)(self._new_pruner)
        self._opened = lru_cache(2)(self._fed)

    @property
    def has_trained(self) -> bool:
        """A checkpoint's folder has the name of a digest alone."""
        return any(self.folder.glob("[0-9a-f]" * DIGEST_LENGTH))

    # What is possible

    def finishes(self) -> Iterator[Finish]:
        """An application that feeds integers can go on doing so."""
        if self.io_type == "float32":
            yield from map(Stored, ("fp32", "fp16"))
        for scheme in _SCHEMES:
            with suppress(Error):
                checked_options(self.net(FLOATS).graph, "auto", (), None, scheme, self.io_type)
                yield Quantized(scheme)

    def sizes(self) -> list[Shape]:
        """The smaller inputs that the net takes, down to a quarter of each side."""
        how = self.examples.training.preprocessing
        # An upscaler would only run more tiles, and arrays of another size cannot be compared.
        is_free = self.examples.choosing.files == PHOTOS and self.judge.task not in _OF_ONE_SIZE
        if not (how and is_free and self.may_resize):
            return []
        size, sizes = np.array(how.size), []
        step = 2 ** int(np.clip(math.log2(size.min() / 6), 2, 5))
        for side in range((size.min() - 1) // step * step, (size.min() - 1) // 4, -step):
            smaller = tuple((np.round(size * side / size.min() / step) * step).astype(int).tolist())
            with suppress(Error):
                sample = self._samples(recipe := (*FLOATS, Resized(smaller)), 1)[0]
                jax.eval_shape(self.net(recipe), sample)
                sizes.append(smaller)
        return sizes

    def area(self, size: Shape) -> float:
        """As a share of the source's input."""
        how: Any = self.examples.training.preprocessing
        return math.prod(size) / math.prod(how.size)

    def sensitive(self, recipe: Recipe) -> list[tuple[str, float]]:
        """The layers of a quantised net with their squared errors, the largest first."""

        def ranked() -> list[tuple[str, float]]:
            graph = (floats := self.net(recipe[:-1])).graph
            known = {x.name for x in graph.nodes if graph.dialect.quantizer.can_keep_float(x.op)}
            losses = layer_losses(
                self.net(recipe), self._samples(recipe, _LOSSES), reference=floats
            )
            return [(x.layer, x.output_error**2) for x in losses if x.layer in known]

        return self.ledger.get(("sensitive", recipe), ranked)

    # Making

    def _net(self, recipe: Recipe) -> Net:
        return load(self.saved(recipe)) if _ends_in_training(recipe) else self._make(recipe)

    def _make(self, recipe: Recipe) -> Net:
        if not recipe:
            return self.source
        net = self.net(before := recipe[:-1])
        deadline.check()
        match recipe[-1]:
            case Folded(in_floats):
                with quietly():
                    return prepared(net) if in_floats else optimize(net)
            case Resized(size):
                resized = declaring(net, self._samples(recipe, 1)[0])
                has_size = "input_size" in net.metadata
                graph = resized.graph.with_metadata(input_size=size) if has_size else resized.graph
                return derive(resized, graph)
            case Pruned(shares):
                pruner = self._pruner(before)
                model = pruner.smallest() if shares is None else pruner.to(dict(shares))
                return optimize(derive(net, *model))
            case Trained():
                return self._trained(recipe)
            case Quantized(scheme, kept, is_rough):
                samples = self._samples(recipe, _ROUGH if is_rough else _CALIBRATION)
                options: Any = {"method": "minmax" if is_rough else "auto", "scheme": scheme}
                options |= {"keep_float": kept, "io_type": self.io_type}
                return quantize(net, samples, **options)
            case Distilled():
                settings = replace(self.settings, epochs=None)
                return self._distilled(recipe, self.net(recipe[:-2]), settings)
            case Stored():
                return net

    def _samples(self, recipe: Recipe, count: int | None = None) -> Samples:
        samples = self.examples.training
        how = samples.preprocessing
        for step in recipe:
            how = replace(how, size=step.size) if how and isinstance(step, Resized) else how
        return replace(samples, paths=samples.paths[:count], preprocessing=how)

    def _new_pruner(self, recipe: Recipe) -> Pruner:
        graph, weights = unpack(self.net(recipe))
        return Pruner(graph, weights, [*calling.each(graph, self._samples(recipe, MOST_SAMPLES))])

    def _distilled(self, recipe: Recipe, teacher: Net, settings: Settings) -> Net:
        samples = self._samples(recipe, self._most_seen)
        return distilled(self.net(recipe[:-1]), teacher, samples, settings, self.folder)

    @property
    def _most_seen(self) -> int:
        return int(np.clip(_FLOPS / max(self.flops, 1), _FEWEST_SEEN, _MOST_SEEN))

    def _trained(self, recipe: Recipe) -> Net:
        resizings = [step for step in recipe if isinstance(step, Resized)]
        net, teacher = self.net(recipe[:-1]), self.net((*FLOATS, *resizings))
        settings = replace(self.settings, seed=self.settings.seed + len(recipe))
        count = len(self.examples.training)
        epochs = max(round(self._most_seen / count), 1)
        if not self.examples.labelled:
            if not settings.epochs and count * _EPOCHS > _FEWEST_SEEN:
                settings = replace(settings, epochs=min(epochs, _EPOCHS))
            return self._distilled(recipe, teacher, settings)
        with quietly():  # Another seed would hold other examples out.
            lesson = teachers_plan(Predictor(teacher), self.data, self.settings)
            plan = students_plan(net, lesson, None, self.data, self.settings)
        if not settings.epochs and epochs < plan.defaults.epochs:
            plan = replace(plan, training=plan.training.thinned(self._most_seen))
            settings = replace(settings, epochs=epochs)
        # At a smaller size the source itself has yet to learn, so it is no teacher there.
        plan = replace(plan, teacher=None if resizings else plan.teacher)
        plan = replace(plan, validation=self.examples.choosing.thinned(_VALIDATION))
        tuned = plan.train(settings, self.folder)
        return derive(tuned, replace(tuned.graph, metadata=net.graph.metadata))

    def _folder_of(self, recipe: Recipe) -> Path:
        return self.folder / f"file-{digest(repr(recipe))}"

    def saved(self, recipe: Recipe) -> Path:
        if not (path := self._folder_of(recipe) / self.file_name).exists():
            last = recipe[-1] if recipe else None
            storage = last.storage if isinstance(last, Stored) else None
            # Only the source and its folded form keep half precision that nothing asked for.
            storage = storage or ("fp32" if recipe[1:] else None)
            net = self._make(recipe) if _ends_in_training(recipe) else self.net(recipe)
            path.parent.mkdir(exist_ok=True)
            with quietly():
                write_together(contents(net, path, storage))
        return path

    # Measuring

    def files(self, recipe: Recipe) -> list[Path]:
        """Those that the runtime reads, and so without the labels and the description beside."""
        path = self.saved(recipe)
        return [*self.source.graph.dialect.files(path), *path.parent.glob("*.data")]

    def content(self, recipe: Recipe) -> str:
        """It is the same for two recipes that give the same file."""

        def hashed() -> str:
            return "".join(
                hashlib.sha256(x.read_bytes()).hexdigest()[:16] for x in self.files(recipe)
            )

        return self.ledger.get(("content", recipe), hashed)

    def _fed(self, recipe: Recipe) -> Fed:
        net = load(self.saved(recipe))
        return net, whole_feeds(net.graph, self._samples(recipe, 1)[0])

    def costs(self, recipe: Recipe, *, timed: bool = True) -> Costs:
        def sizes() -> tuple[Any, ...]:
            memory = summary_for(*self._opened(recipe)).memory
            return sum(x.stat().st_size for x in self.files(recipe)), memory.bytes, memory.lacking

        def time() -> float | None:
            return milliseconds(self._opened(recipe), self._opened(()), self.ledger)

        content = self.content(recipe)
        size, ram, lacking = self.ledger.get(("sizes", content), sizes)
        ms = self.ledger.get(("ms", content), time) if timed else None
        return Costs(size, ms, ram, tuple(lacking))

    def sketch(self, recipe: Recipe, finish: Finish, *, timed: bool) -> Costs:
        """The costs that a net will have once it is trained and finished."""
        costs = self.costs(sketched := (*recipe, recipes.rough(finish)), timed=timed)
        if isinstance(finish, Quantized):
            shutil.rmtree(self._folder_of(sketched), ignore_errors=True)
        return costs

    def compared(self, recipe: Recipe, dataset: Dataset) -> Comparison:
        def score(recipe: Recipe) -> Any:
            key = "choosing" if dataset is self.examples.choosing else "judging"
            return self.ledger.get(
                (key, self.content(recipe)),
                lambda: self.judge.score(load(self.saved(recipe)), dataset),
            )

        return compare(score(recipe), score(()), len(dataset.examples))


def _ends_in_training(recipe: Recipe) -> bool:
    """Such a net is read from its file, and any other is made again."""
    return recipe[-1:] in ((Trained(),), (Distilled(),))
