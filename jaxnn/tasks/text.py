"""Text recognisers, which are measured and trained on pictures of lines."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import jax.numpy as jnp
import numpy as np
import optax
import scipy
from jax import Array
from PIL import Image, ImageDraw

from jaxnn import image
from jaxnn.core import Graph, forms
from jaxnn.data import datasets
from jaxnn.data.datasets import lines
from jaxnn.data.datasets.dataset import Dataset, Example
from jaxnn.data.datasets.files import counted, skip
from jaxnn.errors import Error, located, require
from jaxnn.net import Net
from jaxnn.passes.dataflow import features, heads
from jaxnn.tasks.cases import Case
from jaxnn.tasks.finetuning import classes
from jaxnn.tasks.finetuning.augmentation import recolored
from jaxnn.tasks.finetuning.plan import OWN_LOSS, Defaults, Objective, Plan, Settings, fixed_size
from jaxnn.tasks.metrics import ratio
from jaxnn.tasks.prediction import Predictor
from jaxnn.tasks.preprocessing import UNIT, Preprocessing
from jaxnn.tasks.readings import ctc
from jaxnn.tasks.readings.reading import Size
from jaxnn.tasks.results import Prediction
from jaxnn.tasks.task import Figure, Report, Sheet, Task, finite, register

_DEFAULTS = Defaults(epochs=3, least_steps=200, rate=4e-3, batch_size=8)
_LINES, _PAGE = [(32, 320), (48, 320), (64, 320)], (960, 960)
"""The sizes of PaddleOCR. A recogniser pools its height away, and so refuses one that is less."""
_WIDENINGS = 1, 2, 4
"""Each width needs a program of its own, and attention takes time by its square."""
_MOST_SQUEEZE, _LONGEST = 1.25, 1000
_STRETCH, _MARGIN = 0.15, 0.12
_STEPS = WeakKeyDictionary[Predictor, dict[int, int]]()


def _usual_sizes(graph: Graph) -> Sequence[Size]:
    """A recogniser has one head. A detector ends in a transposed convolution to one channel."""
    names = heads(graph)
    last = [graph.form(node) for node in graph.nodes if node.name in names]
    if all(isinstance(x, forms.Linear) and x.transposed and x.kernel[-1] == 1 for x in last):
        return [_PAGE] if last else []
    return [] if last[1:] else _LINES


def _size(predictor: Predictor) -> Size | None:
    for size in _usual_sizes(predictor.net.graph):
        with suppress(Error):
            how = Preprocessing.of(predictor.net, size)
            how = how if how.is_known else how.scaled(UNIT)
            if size == _PAGE or ctc.steps_of(predictor.shapes(how, size), size[1]):
                reading = predictor.photo_reading(how, size)
                if reading.task == "text" or reading.decoder == "db":
                    return size
    return None


def _line(predictor: Predictor) -> tuple[ctc.Line, list[str]]:
    """The reading, and the text of each class."""
    reading = predictor.reading()
    assert isinstance(reading, ctc.Line)
    with located(predictor.net.graph.source):
        return reading, reading.alphabet(predictor.net.graph.labels)


def _steps(predictor: Predictor) -> dict[int, int]:
    """By each width that the model takes."""
    if not (found := _STEPS.setdefault(predictor, {})):
        height, least = (how := fixed_size(predictor)).size or ()
        with suppress(Error):
            for width in (least * factor for factor in _WIDENINGS):
                steps = ctc.steps_of(predictor.shapes(how, (height, width)), width)
                require(steps > max(found.values(), default=0), "its width is fixed")
                found[width] = steps
    return found


def _predict(predictor: Predictor, photo: np.ndarray) -> Prediction:
    """A line that is wider than the model takes is read in windows, which overlap by half."""
    (reading, alphabet), how = _line(predictor), fixed_size(predictor)
    height, width = how.size or ()
    needed, hop = ctc.width_at(height, photo.shape), 0
    require(needed <= _LONGEST * height, f"a line can be {_LONGEST} times as wide as it is high")
    if needed > width:
        steps = _steps(predictor)
        width = min((each for each in steps if each >= needed), default=max(steps))
        hop = steps[width] // 2 if needed > _MOST_SQUEEZE * width else 0
    shift = hop and round(hop * width / steps[width])
    starts = range(0, needed - width + shift, shift) if hop else [0]
    whole, _ = reading.fit(photo, (height, starts[-1] + width))
    outputs = [predictor.outputs(how.normalize(whole[:, x : x + width])) for x in starts]
    y = ctc.joined([ctc.probabilities(y) for (y,) in outputs], hop, reading.blank)
    text, score = ctc.decoded(y, alphabet)
    return Prediction(() if hop else outputs[0], scores=np.array([score]), text=text)


def _report(found: Prediction, sheet: Sheet) -> Report:
    if found.corners is None or sheet.photo is None:
        return {"text": found.text, "score": finite(found.scores[0])}
    picture, items = Image.fromarray(sheet.photo), []
    for text, score, corners in zip(found.text.split("\n"), found.scores, found.corners):
        items.append({"text": text, "score": finite(score), "corners": corners.round(1).tolist()})
        ImageDraw.Draw(picture).polygon(corners.ravel().tolist(), outline="red", width=2)
    return {"text": found.text, "lines": items, "saved": sheet.save("out.png", np.array(picture))}


def _printed(report: Report) -> Iterator[str]:
    found = [line for line in report.get("lines", [report]) if line["text"]]
    yield from [f"{line['score']:7.4f}  {line['text']}" for line in found] or ["nothing found"]
    if "saved" in report:
        yield f"saved {report['saved']}"


def edit_distance(one: str, other: str) -> int:
    """How many characters must be put in, left out or changed.

    >>> edit_distance("kitten", "sitting")
    3
    """
    row = list(range(len(other) + 1))
    for count, character in enumerate(one, 1):
        above, row = row, [count]
        for (diagonal, up), theirs in zip(pairwise(above), other):
            row.append(min(up + 1, row[-1] + 1, diagonal + (character != theirs)))
    return row[-1]


def _cer(predictor: Predictor, dataset: Dataset) -> Report:
    errors, cases = [], []
    for path, truth in dataset.examples:
        found = predictor(image.load(path))
        errors.append(edit_distance(unicodedata.normalize("NFC", found.text.strip()), truth))
        cases.append(Case(errors[-1] / max(len(truth), 1), truth, found.text, found.scores[0]))
    lengths = [len(case.truth) for case in cases]
    return {
        "cer": sum(errors) / max(sum(lengths), 1),
        "cases": cases,
        "resampled": ratio(errors, lengths),
        "error_name": "edits for each character",
    }


def _plan(predictor: Predictor, data: Path, settings: Settings) -> Plan:
    (reading, old), how = _line(predictor), fixed_size(predictor)
    training, validation = datasets.for_training(lines.read, data, settings.val, settings.seed)
    size, steps = _training_size(predictor, training)
    # An entry of a dictionary may be several code points, as a flag is.
    longer = sorted((name for name in old if name[1:]), key=len, reverse=True)
    split = re.compile("|".join([*map(re.escape, longer), "."]), re.DOTALL).findall
    training = _without_long_lines(training, split, steps)
    new = sorted({name for _, text in training.examples for name in split(text)} - {*old})
    net, alphabet, notes = predictor.net, old, []
    few = (image.load(path) for path, _ in training.thinned(16).examples)
    samples = [how.normalize(reading.fit(photo, how.size or ())[0]) for photo in few]
    if new:
        notes.append(f"characters are added to the dictionary: {counted(new)}")
        net, alphabet = _with_characters(net, old, new, samples)
    # As PaddleOCR has a dictionary: without the blank, and without the last space.
    names = [name for name in alphabet if name]
    labels = tuple(names[:-1] if names[-1] == " " else names)
    net = classes.declaring(net, samples[0], labels=labels, task="text")
    numbers = {name: number for number, name in enumerate(alphabet)}
    codes = {text: [numbers[name] for name in split(text)] for _, text in training.examples}
    return Plan(
        net=net,
        trained=net.without_softmax(),
        preprocessing=how,
        training=training,
        validation=validation,
        sampler=partial(_samples, reading, size, codes),
        loss=Objective(how.normalize, partial(_loss, numbers[""])),
        defaults=_DEFAULTS,
        mirrors=False,
        heads=heads(net.graph) if new else (),
        notes=notes,
    )


def _training_size(predictor: Predictor, training: Dataset) -> tuple[Size, int]:
    """The least at which nine lines in ten are hardly squeezed, and its number of steps."""
    height, steps = (fixed_size(predictor).size or ())[0], _steps(predictor)
    shapes = (image.load(path).shape for path, _ in training.thinned(200).examples)
    needed = np.quantile([ctc.width_at(height, shape) for shape in shapes], 0.9) / _MOST_SQUEEZE
    width = min((each for each in steps if each >= needed), default=max(steps))
    return (height, width), steps[width]


def _without_long_lines(training: Dataset, split: Any, steps: int) -> Dataset:
    def fits(text: str) -> bool:  # A blank must part a character from the same one.
        return len(names := split(text)) + sum(a == b for a, b in pairwise(names)) <= steps

    which = f"lines with more characters than fit the model's {steps} steps"
    kept = [(path, text) for path, text in training.examples if fits(text)]
    require(kept, f"{training.path}: has only {which}: cut them into words")
    skip([path for path, text in training.examples if not fits(text)], which)
    return replace(training, examples=kept)


def _with_characters(
    net: Net, old: list[str], new: list[str], samples: Sequence[Any]
) -> tuple[Net, list[str]]:
    """The old keep their numbers, but for a last space and blank, which stay last."""
    graph, count, layers = net.graph, len(old), heads(net.graph)
    if [features(graph, node) for node in graph.nodes if node.name in layers] != [count]:
        raise Error(f"{graph.source}: its last layer cannot take new characters: {OWN_LOSS}")
    end = count - (not old[-1])
    end -= old[end - 1] == " "
    same, means = scipy.sparse.eye_array(count).tocsc(), np.full((count, len(new)), 1 / count)
    mixture = scipy.sparse.hstack([same[:, :end], means, same[:, end:]], "csc", np.float32)
    alphabet = [*old[:end], *sorted(new, key=" ".__eq__), *old[end:]]
    return classes.with_outputs(net, {layers[0]: mixture}, samples), alphabet


def _samples(
    reading: ctc.Line,
    size: Size,
    codes: dict[str, list[int]],
    examples: Iterable[Example],
    rng: np.random.Generator,
) -> Iterator[Any]:
    """A detector's boxes leave other margins, so those vary. Nothing is cropped away."""
    longest = max(1, *map(len, codes.values()))
    for path, text in examples:
        photo = image.load(path)
        margins = rng.uniform(-_MARGIN, _MARGIN, (2, 2)).clip(0) * len(photo)
        photo = np.pad(photo, [*margins.astype(int), (0, 0)], "edge")
        width = ctc.width_at(size[0], photo.shape) * rng.uniform(1 - _STRETCH, 1 + _STRETCH)
        resized: Any = image.resize(photo, (size[0], int(np.clip(width, 1, size[1]))))
        fitted, _ = reading.fit(np.asarray(recolored(Image.fromarray(resized), rng)), size)
        yield fitted, np.array(codes[text] + [-1] * (longest - len(codes[text])), np.int32)


def _loss(blank: int, _: Graph, outputs: Array, batch: Any) -> Array:
    codes = batch[1]
    logits = outputs.reshape(len(codes), *(n for n in outputs.shape[1:] if n != 1))
    no_padding, padding = jnp.zeros(logits.shape[:2]), (codes < 0).astype(float)
    return optax.ctc_loss(logits, no_padding, codes.clip(0), padding, blank_id=blank)


register(
    Task(
        name="text",
        families=[ctc.readings],
        decoders=["db"],
        size=_size,
        predict=_predict,
        report=_report,
        lines=_printed,
        dataset=lines.read,
        measure=_cer,
        figures={"cer": Figure("CER", "{:.2%}", lower_is_better=True)},
        planners={None: _plan},
    )
)
