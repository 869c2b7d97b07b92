"""`jaxnn finetune`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import jax.numpy as jnp
import typer

from jaxnn.cli.destination import Output, destination
from jaxnn.cli.options import Bgr, LabelsFile, Mean, Model, Norm, Size, Task, Val, described
from jaxnn.cli.process import silence_orbax, use_a_device_for_each_core
from jaxnn.errors import located, printable, require, warn
from jaxnn.files import contents, load
from jaxnn.loaders.atomic import write_together
from jaxnn.loaders.labels import format_labels
from jaxnn.loaders.sidecars import labels_destination
from jaxnn.net import Net, unpack
from jaxnn.tasks.evaluation import headline, measure, predictor_for, score
from jaxnn.tasks.finetuning import plan_for
from jaxnn.tasks.finetuning.plan import DIGEST_LENGTH, Plan, Settings
from jaxnn.tasks.prediction import Predictor
from jaxnn.training.checkpoints import Checkpoints

_LARGEST_DEFAULT_BATCH = 32


def finetune(
    model: Model,
    data: Annotated[
        Path,
        typer.Argument(
            help="Class folders; a data.yaml, Pascal VOC or COCO's JSON; images/ with masks/; or "
            "photos, for an upscaler."
        ),
    ],
    output: Output,
    val: Val = None,
    in_float: Annotated[bool, typer.Option("--float", help="Dequantise the model first.")] = False,
    epochs: Annotated[
        int | None,
        typer.Option(min=1, help="By default 5 for a classifier, and 20 for a detector."),
    ] = None,
    size: Size = None,
    mean: Mean = None,
    norm: Norm = None,
    bgr: Bgr = False,
    task: Task = None,
    labels: LabelsFile = None,
    freeze: Annotated[
        list[str] | None,
        typer.Option(help="A pattern of layer names, or before:BLOB. It can be repeated."),
    ] = None,
    rate: Annotated[float | None, typer.Option(min=0, help="The relative size of a step.")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1)] = None,
    mirror: Annotated[
        bool, typer.Option(help="Mirror photos at random, unless it is a classifier.")
    ] = True,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    bf16: Annotated[bool, typer.Option("--bf16", help="Compute in bfloat16.")] = False,
) -> None:
    """Train a model on your own data. If it is stopped, the same command resumes it."""
    use_a_device_for_each_core(batch_size or _LARGEST_DEFAULT_BATCH)
    silence_orbax()
    net = described(load(model), mean, norm, bgr, task, labels)
    require(
        in_float or not (bf16 and unpack(net)[0].is_quantized),
        f"{model}: is quantised, so --bf16 needs --float",
    )
    dtype = jnp.dtype(jnp.bfloat16) if bf16 else None
    settings = Settings(val, epochs, freeze, rate, batch_size, mirror, seed, dtype)
    with destination(net, output):
        predictor = Predictor(net.dequantized() if in_float else net, size=size)
        print(f"input: {predictor.preprocessing}\ntask: {predictor.reading()}", flush=True)
        plan = plan_for(predictor, data, settings)
        with located(output):
            contents(plan.net, output)  # What cannot be saved is refused before the training.
        _introduce(plan)
        size = None if plan.preprocessing.size else size  # The new net declares its own.
        before = measure(predictor_for(plan.net, size), plan.validation)
        print(headline(before, "before"), flush=True)
        checkpoints = Path(f"{output}.checkpoints")
        saved = _save(plan.train(settings, checkpoints), output)
        for run in checkpoints.glob("[0-9a-f]" * DIGEST_LENGTH + "/"):
            Checkpoints(run).delete()
        with suppress(OSError):  # It holds something of the user's.
            checkpoints.rmdir()
        after = measure(predictor_for(load(output), size), plan.validation)
        print(f"{headline(after, 'after')}, from the saved file\nsaved {saved}")
        if score(after) < score(before):
            warn("the model has become worse on the validation photos: try a lower --rate")


def _introduce(plan: Plan) -> None:
    training, validation = plan.training, plan.validation
    classes = f"{len(training.names)} classes: " if training.names else ""
    source = "" if validation.path == training.path else f" from {printable(validation.path)}"
    counts = f"{len(training.examples)} images to train on, {len(validation.examples)} to validate"
    print(classes + counts + source, *map(printable, plan.notes), sep="\n")
    if unpack(plan.net)[0].is_quantized:
        print("it is trained as int8: --float is faster, and gives a float model")


def _save(net: Net, output: Path) -> str:
    """Gives the names to tell the user."""
    with located(output):
        files, shown = contents(net, output, strict=True), [output]
        if labels := unpack(net)[0].labels:
            shown.append(labels_destination(output))
            files[shown[-1]] = [format_labels(labels)]
        write_together(files)
    return " and ".join(map(printable, shown))
