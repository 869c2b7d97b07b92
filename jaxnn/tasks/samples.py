"""Files of inputs, as samples to calibrate, rank and distil on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxnn import image
from jaxnn.core import calling
from jaxnn.data import arrays, sounds
from jaxnn.data.datasets.dataset import Dataset
from jaxnn.data.kinds import ARRAYS, files_like
from jaxnn.errors import Error, located, note, require, warn
from jaxnn.net import Net, compile_for_any_weights, derive
from jaxnn.passes.logits import up_to_logits
from jaxnn.tasks.evaluation import dataset_for, measure, predictor_for
from jaxnn.tasks.matching import matched
from jaxnn.tasks.prediction import Predictor
from jaxnn.tasks.preprocessing import Preprocessing
from jaxnn.tasks.probing import with_front_end
from jaxnn.tasks.readings.reading import Reading
from jaxnn.tasks.settling import settled
from jaxnn.training.distillation import Varied

_MOST_OF_A_DATASET, _LEAST_CROP = 500, 0.7
_STRETCHED = Reading("arrays", "nothing else is known")


def expanded(inputs: Sequence[Path], *suffixes: str) -> Iterator[Path]:
    """The files, and in the folders those of any kind of input or of other suffixes."""
    for path in inputs:
        with located(path):
            path.stat()
            if not path.is_dir():
                yield path
            elif found := image.files_in(path, (*arrays.SUFFIXES, *sounds.SUFFIXES, *suffixes)):
                yield from found
            else:
                raise Error("holds no photos, recordings or arrays")


@dataclass(frozen=True)
class Samples(Sequence[Any]):
    """Inputs for a net, each read when it is asked for."""

    paths: Sequence[Path]
    preprocessing: Preprocessing | None = None
    reading: Reading = field(default=_STRETCHED, repr=False)
    """It says how a photo is fitted into the input."""

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: Any) -> Any:
        data = files_like(path := self.paths[index]).read(path)
        if not self.preprocessing or arrays.holds_arrays(path):
            return data
        return self.preprocessing.prepared(data, self.reading.fit)


@dataclass(frozen=True)
class Augmented(Samples, Varied):
    """For training. A photo is mirrored half of the time, if that is allowed."""

    mirror: bool = True

    def varied(self, index: int, rng: np.random.Generator) -> Any:
        how, path = self.preprocessing, self.paths[index]
        if not how or not how.size or arrays.holds_arrays(path):
            return self[index]
        data = how.varied(files_like(path).read(path), rng, _LEAST_CROP, self.mirror)
        return how.prepared(data, self.reading.fit)


def for_inputs(net: Net, size: str | None, inputs: Sequence[Path], val: Path | None) -> Net:
    """The net, described with how it takes photos or recordings, if those are among the inputs."""
    if are_arrays(inputs):
        return net
    data = val or inputs[0]
    return settled(predictor_for(with_front_end(net, data), size), data)


def _is_index(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml", ".json", ".txt")


def are_arrays(inputs: Sequence[Path]) -> bool:
    return all(map(arrays.holds_arrays, expanded(inputs)))


def _usable(predictor: Predictor, inputs: Sequence[Path]) -> list[Path]:
    """A file that cannot be read, or that the net does not take, is skipped with a warning."""
    net, own, paths = predictor.net, predictor.kind.files, []
    for path in expanded(inputs):
        try:
            if (files := files_like(path)) == ARRAYS:
                data = files.read(path)
                with located(path):
                    jax.eval_shape(net, calling.bind(net.graph, [data]))
            else:
                require(files == own, f"{path}: is a {files.noun}, and the model takes {own.noun}s")
                files.check(path)
        except Error as error:
            warn(f"{error}; it is skipped")
        else:
            paths.append(path)
    require(paths, "none of the inputs can be used")
    return paths


def samples_and_dataset(
    predictor: Predictor, inputs: Sequence[Path], val: Path | None
) -> tuple[Samples, Dataset | None]:
    """What to calibrate on and, if the inputs are a dataset for the model, what to measure on."""
    if are_arrays(inputs):
        return Samples(_usable(predictor, inputs)), None
    how, reading, is_index = predictor.preprocessing, _STRETCHED, _is_index(inputs[0])
    note(f"input: {how}")
    paths, validation = [], None
    try:
        reading = predictor.reading()
        require(val or not inputs[1:], f"the {predictor.kind.files.noun}s are not one dataset")
        validation = matched(predictor, dataset_for(predictor, val or inputs[0], "val"))
        measure(predictor, validation.thinned(1))
        if is_index or not val:
            training = dataset_for(predictor, inputs[0], "train").thinned(_MOST_OF_A_DATASET)
            paths = [path for path, _ in training.examples]
    except Error as error:
        if is_index or val:
            raise
        note(f"only the outputs are compared: {error}")
        validation = None
    return Samples(paths or _usable(predictor, inputs), how, reading), validation


def output_error(
    net: Net, reference: Net, samples: Sequence[Any], own: Sequence[Any] | None = None
) -> float:
    """The root mean square, as a fraction of the deviation of the logits or the like.

    `own` has the same samples as the net takes them, if the reference takes them otherwise.
    """

    def outputs(model: Net, samples: Sequence[Any]) -> list[Any]:
        run = compile_for_any_weights(derive(model, up_to_logits(model.graph)))
        feeds = calling.each(model.graph, samples)
        return [[np.float32(y) for y in run(each).values()] for each in feeds]

    errors = []
    for ours, theirs in zip(zip(*outputs(net, own or samples)), zip(*outputs(reference, samples))):
        y, expected = (np.concatenate([np.ravel(x) for x in each]) for each in (ours, theirs))
        errors.append(np.mean((y - expected) ** 2) / (expected.var() + 1e-12))
    return float(np.sqrt(np.mean(errors)))
