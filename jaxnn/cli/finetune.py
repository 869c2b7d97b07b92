"""`jaxnn finetune`."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import optax
import typer
from flax import nnx
from jax import Array

from jaxnn import image
from jaxnn.cli.destination import Output, destination
from jaxnn.cli.options import Bgr, Mean, Model, Norm, Size
from jaxnn.cli.process import silence_orbax, use_a_device_for_each_core
from jaxnn.errors import Error, located, printable
from jaxnn.files import contents, load
from jaxnn.loaders.atomic import write_together
from jaxnn.loaders.labels import format_labels
from jaxnn.loaders.sidecars import labels_destination
from jaxnn.net import ActivationScale, Net, unpack
from jaxnn.tasks import class_folders
from jaxnn.tasks.preprocessing import Preprocessing
from jaxnn.training.checkpoints import Checkpoints
from jaxnn.training.fit import fit
from jaxnn.training.optimizer import relative_adam

_LEAST_STEPS, _EPOCHS = 150, 5
_SMOOTHING = 0.05
_DIGEST_LENGTH = 16


def finetune(
    model: Model,
    data: Annotated[
        Path,
        typer.Argument(help="A folder of images for each class, or train/ and val/ with such."),
    ],
    output: Output,
    epochs: Annotated[
        int | None, typer.Option(min=1, help=f"By default {_EPOCHS}, which repeat few images.")
    ] = None,
    size: Size = None,
    mean: Mean = None,
    norm: Norm = None,
    bgr: Bgr = False,
    freeze: Annotated[
        list[str] | None,
        typer.Option(help="A pattern of layer names, or before:BLOB. It can be repeated."),
    ] = None,
    rate: Annotated[float, typer.Option(min=0, help="The relative size of a step.")] = 8e-3,
    batch_size: Annotated[int, typer.Option(min=1)] = 32,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Train a classifier on your own images. If it is stopped, the same command resumes it."""
    use_a_device_for_each_core(batch_size)
    silence_orbax()
    net = load(model)
    with destination(net, output):
        preprocessing = Preprocessing.of(net, size, mean, norm, bgr)
        _train(net, data, output, preprocessing, epochs, freeze, rate, batch_size, seed)


def _train(
    net: Net,
    data: Path,
    output: Path,
    preprocessing: Preprocessing,
    epochs: int | None,
    freeze: list[str] | None,
    rate: float,
    batch_size: int,
    seed: int,
) -> None:
    if not (shape := preprocessing.size):
        raise Error("training needs one size for all images, as in --size 224")
    blobs = [item.removeprefix("before:") for item in freeze or () if item.startswith("before:")]
    frozen = net.select(
        *(item for item in freeze or () if not item.startswith("before:")), before=blobs
    )
    dataset = class_folders.read_dataset(data, net.metadata.get("labels", ()), seed)
    classes, training, held_out = dataset.classes, dataset.training, dataset.validation
    print(f"input: {preprocessing}")
    print(
        f"{len(classes)} classes: {len(training)} images to train on, {len(held_out)} to validate"
        + (f" from {printable(dataset.validation_folder)}" if dataset.validation_folder else "")
    )

    def prepare(photo: np.ndarray) -> image.Pixels:
        return preprocessing.normalize(image.resize(photo, shape))

    samples = [prepare(image.load(path)) for path, _ in training[:: len(training) // 16 + 1]]
    net = _fitted(net, samples, classes, seed)
    with located(output):
        contents(net, output)  # What cannot be saved is refused before the training.
    validation = class_folders.Batches(held_out, prepare, batch_size)
    batches = class_folders.Batches(training, prepare, min(batch_size, len(training)))
    if not epochs:  # Longer epochs, not more: each ends with a validation and a checkpoint.
        epochs, repeats = _EPOCHS, -(-_LEAST_STEPS // (_EPOCHS * len(batches)))
        batches = class_folders.Batches(training * repeats, prepare, min(batch_size, len(training)))
    print(f"accuracy before: {_accuracy(net, validation):.1%}", flush=True)

    # A run resumes only what the same model, data and options began.
    options = repr((preprocessing, epochs, len(batches), freeze, rate, batch_size, seed))
    digest = hashlib.sha256(options.replace("Preprocessing", "Recipe", 1).encode())  # As released.
    digest.update(repr([(p.name, p.stat().st_size, y) for p, y in training]).encode())
    for array in jax.tree.leaves(net):
        digest.update(np.asarray(array).tobytes())
    checkpoints = Path(f"{output}.checkpoints", digest.hexdigest()[:_DIGEST_LENGTH])
    logits = net.without_softmax()
    fit(
        logits,
        lambda epoch: replace(batches, seed=(seed, epoch)),
        _loss,
        relative_adam(rate, epochs * len(batches)),
        epochs=epochs,
        validation=validation,
        maximize="accuracy",
        frozen=frozen,
        trainable=(nnx.Param, ActivationScale),
        checkpoints=checkpoints,
        chunked=True,
    )
    tuned = Net(unpack(net)[0], {**unpack(net)[1], **unpack(logits)[1]})
    with located(output):
        files = contents(tuned, output, strict=True)
        labels = labels_destination(output)
        write_together(files | {labels: [format_labels(classes)]})
    for run in checkpoints.parent.glob("[0-9a-f]" * _DIGEST_LENGTH + "/"):
        Checkpoints(run).delete()
    with suppress(OSError):  # It holds something of the user's.
        checkpoints.parent.rmdir()
    saved = load(output)
    graph = unpack(saved)[0]  # It may have become an ncnn model.
    if graph.dialect.is_channels_first(graph, graph.inputs[0]) != preprocessing.channels_first:
        validation = replace(validation, prepare=lambda photo: prepare(photo).transpose(2, 0, 1))
    print(f"accuracy after: {_accuracy(saved, validation):.1%}, from the saved file")
    print(f"saved {printable(output)} and {printable(labels)}")


def _fitted(net: Net, samples: list[image.Pixels], labels: list[str], seed: int) -> Net:
    """The net with a head for the classes, declaring the size that it is trained at."""
    x, classes = samples[0], len(labels)
    outputs = jax.tree.leaves(jax.eval_shape(net, x))
    if len(outputs) != 1 or outputs[0].size != max(outputs[0].shape):
        shapes = " and ".join(str(y.shape) for y in outputs)
        raise Error(f"this command trains classifiers, but the model gives {shapes}: use jaxnn.fit")
    if outputs[0].size != classes:
        print(f"the head has {outputs[0].size} outputs, and is replaced")
        net = net.replace_head(classes, seed=seed, samples=samples)
    graph, weights = unpack(net)
    graph = replace(graph, input_shapes=((*graph.dialect.batch_shape, *x.shape),))
    return Net(graph.with_metadata(labels=tuple(labels)), weights)


def _loss(net: Net, batch: Any) -> tuple[Array, dict[str, Array]]:
    xs, labels = batch
    logits = jax.vmap(net)(xs).reshape(len(xs), -1)
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[1]), _SMOOTHING)
    losses = optax.softmax_cross_entropy(logits, targets)
    return losses.mean(), {"accuracy": logits.argmax(1) == labels}


def _accuracy(net: Net, batches: class_folders.Batches) -> float:
    run = net.compile()
    return float(np.mean([np.argmax(run(x)) == y for batch in batches for x, y in zip(*batch)]))
