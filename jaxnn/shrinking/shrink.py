"""`jaxnn.shrink`."""

import hashlib
import math
import os
import platform
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from joblib import cpu_count

from jaxnn import formats
from jaxnn.data.datasets.dataset import Dataset
from jaxnn.data.datasets.files import reading_once
from jaxnn.errors import Error, located, note, quietly, require, warn
from jaxnn.files import PathLike, contents, in_format_of, load
from jaxnn.loaders.atomic import check_local, write_together
from jaxnn.net import Net, derive, unpack
from jaxnn.pruning.prune import prepared
from jaxnn.quantization.quantize import checked_options
from jaxnn.shrinking import examples, ledger, verdict
from jaxnn.shrinking.judge import Judge
from jaxnn.shrinking.limits import Limits, positive
from jaxnn.shrinking.recipes import Recipe
from jaxnn.shrinking.result import Shrinking
from jaxnn.shrinking.search import Search
from jaxnn.shrinking.workshop import Workshop
from jaxnn.tasks.evaluation import predictor_for
from jaxnn.tasks.finetuning.classes import declaring
from jaxnn.tasks.finetuning.plan import Settings, digest
from jaxnn.tasks.runtime import summary_for, whole_feeds
from jaxnn.tasks.samples import Samples, for_inputs, samples_and_dataset
from jaxnn.training import deadline

PREFIX = "shrink-"


@reading_once()
def shrink(
    net: Net,
    data: PathLike,
    output: PathLike,
    *,
    max_bytes: int | str | None = None,
    max_ms: float | None = None,
    max_ram: int | str | None = None,
    max_drop: float | None = None,
    val: PathLike | None = None,
    size: Sequence[int] | str | None = None,
    keep_size: bool = False,
    io_type: str | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    seed: int = 0,
    checkpoints: PathLike | None = None,
) -> Shrinking:
    """Writes the most accurate file that meets every limit, or with `max_drop` alone the smallest.

    It tries folding, fewer bits, a smaller input and pruning, the cheapest first.

    Args:
        data: A dataset with the net's classes, or a folder of photos, recordings or arrays.
            Without labels, the metric is the agreement with the net.
        output: Its suffix gives the format.
        max_bytes: The size of the file, as a number or a text such as "300K".
        max_ms: The time for one input in the format's runtime, on this machine.
        max_ram: TFLite Micro's arena, or for other formats the peak of live blobs.
        max_drop: In points of the metric, which are hundredths, or in dB.
        keep_size: Tries no smaller input.
        io_type: For TFLite, as in `quantize`. By default, the net's own.
        epochs: Of each training after pruning or resizing.
        minutes: After so long, the best so far is written.
        checkpoints: A folder from which the same call resumes, also with other limits.

    Raises:
        Error: No candidate fits. Its `result` has those that were tried.

    >>> described = jaxnn.tasks.describe(net, norm=1 / 255)
    >>> jaxnn.shrink(described, "digits", "small.param", max_bytes="70K").chosen.name
    'int8'
    """
    end = time.monotonic() + 60 * (positive("minutes", minutes) or math.inf)
    limits, output = Limits.of(max_bytes, max_ms, max_ram, max_drop), Path(output)
    if not isinstance(net, Net):
        raise Error(f"can only shrink a jaxnn.Net, not {type(net).__name__}")
    require(isinstance(data, str | os.PathLike), "`data` must be the path of a dataset or a folder")
    require(epochs is None or epochs > 0, "`epochs=...` must be positive")
    with located(output):
        check_local(output)
        dialect = formats.by_name(output)
    if limits.ms:
        with located("`max_ms=...`"):
            dialect.runtime.require()
    settings = Settings(None if val is None else Path(val), epochs, seed=seed)
    with ExitStack() as stack:
        root = Path(checkpoints or stack.enter_context(TemporaryDirectory()))
        shop = _workshop(net, Path(data), output, size, io_type, settings, root)
        shop.may_resize = not keep_size
        search, is_complete = Search(shop, limits), False
        with suppress(deadline.TimeIsUp), deadline.at(end):
            verdict.check_start(search, shop, limits)
            search.run()
            is_complete = True
        result = verdict.reached(search, shop, limits, list(_method(shop)), is_complete)
        if result.chosen:
            _write(shop, result.chosen.recipe, output)
        kept = f". What was measured stays in {root}, for the next run" if checkpoints else ""
        if is_complete and (result.chosen or not shop.has_trained):
            shutil.rmtree(shop.folder)
            kept = ""
    if not result.chosen:
        raise verdict.NoFitError(verdict.reasons(search, result) + kept, result)
    if not is_complete:
        warn(f"the time was up before the search ended, so a better file may exist{kept}")
    return result


def _workshop(
    net: Net,
    data: Path,
    output: Path,
    size: Any,
    io_type: str | None,
    settings: Settings,
    root: Path,
) -> Workshop:
    net, samples, validation = _source(net, data, output, size, settings.val)
    with quietly():
        floats = prepared(net)
    io_type = _io_type(net, floats, io_type)
    flops = summary_for(net, whole_feeds(net.graph, samples[0])).flops or 0
    parts = examples.parted(net, floats, samples, validation, data, settings, flops)
    judge = Judge(net, parts)
    with located(output):  # What cannot be saved is refused before the work.
        stored = hashlib.sha256(b"".join(contents(net, output, strict=True)[output])).digest()
    about = (
        (ledger.VERSION, platform.node(), judge.in_runtime, output.name, io_type),
        (stored, net.metadata, replace(settings, val=None), parts.fingerprint()),
    )
    folder = root / (PREFIX + digest(repr(about), net))
    return Workshop(net, data, parts, judge, settings, io_type, flops, folder, output.name)


def _source(
    net: Net, data: Path, output: Path, size: Any, val: Path | None
) -> tuple[Net, Samples, Dataset | None]:
    """The net in the output's format, declaring the one size at which it is measured."""
    net = for_inputs(net, size, [data], val)
    samples, validation = samples_and_dataset(predictor_for(net, size), [data], val)
    if how := samples.preprocessing:
        require(how.size, f"{net.graph.source}: {how.NEEDS_SIZE}")
        net = declaring(net, samples[0]) if size or None in net.input_shapes else net
    with located(output):
        if formats.by_name(output) != net.graph.dialect:
            net = derive(net, *in_format_of(output, *unpack(net)))
            note(f"the source is converted to {net.graph.dialect} first")
            samples, validation = samples_and_dataset(predictor_for(net, None), [data], val)
    return net, samples, validation


def _io_type(net: Net, floats: Net, asked: str | None) -> str:
    own = net.graph.tensor(net.inputs[0])
    if not asked:
        return own.dtype if own.quantized and own.dtype in ("int8", "uint8") else "float32"
    with located(net.graph.source):
        checked_options(floats.graph, "auto", (), None, "int8", asked)
    return asked


def _method(shop: Workshop) -> Iterator[str]:
    graph, parts = shop.source.graph, shop.examples
    runtime, memory = graph.dialect.runtime.name, shop.source.summary().memory.name
    if shop.costs(()).ms:
        cores = cpu_count()
        yield f"Times are for one input in {runtime} on this machine, with up to {cores} cores."
    yield f"RAM is the {memory}, in bytes."
    metric = "metric" if parts.has_labels else "agreement with the source"
    yield (
        f"The {metric} is each saved file's in {runtime if shop.judge.in_runtime else 'jaxnn'}, on "
        f"{len(parts.choosing.examples):,} examples that were not trained on. ± is a 95% interval."
    )


def _write(shop: Workshop, recipe: Recipe, output: Path) -> None:
    """The very bytes that were measured, with the labels and the description."""
    net = load(shop.saved(recipe))
    with located(output):
        measured = {output.with_name(x.name): [x.read_bytes()] for x in shop.files(recipe)}
        files = contents(net, output, strict=True)
        write_together(files | measured if measured.keys() <= files.keys() else files)
    for before, now in zip(_ends(shop.source), _ends(net)):
        if now != before:
            note(f"its application must follow: {now}, where the source has {before}")


def _ends(net: Net) -> Iterator[str]:
    """What an application knows of each input and output."""
    for shape in net.input_shapes:
        yield f"an input of shape {shape}"
    for side, names in ("input", net.inputs), ("output", net.graph.outputs):
        for t in map(net.graph.tensor, names):
            steps = (
                f" with scale {t.scales[0]:.7g} and zero point {t.zero_points[0]}"
                if t.quantized
                else ""
            )
            yield f"an {side} of {t.dtype}{steps}"
