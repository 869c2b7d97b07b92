"""`jaxnn finetune`."""

import hashlib
import shutil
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
from jaxnn.cli.destination import Output, check_destination
from jaxnn.cli.process import use_a_device_for_each_core
from jaxnn.cli.recipe import Bgr, Mean, Model, Norm, Recipe, Size
from jaxnn.errors import Error, located, printable
from jaxnn.files import load, save
from jaxnn.loaders.labels import labels_path
from jaxnn.net import ActivationScale, Net, unpack
from jaxnn.training import images
from jaxnn.training.fit import fit
from jaxnn.training.optimizer import relative_adam

_LEAST_STEPS, _EPOCHS = 150, 5
_SMOOTHING = 0.05


def finetune(
    model: Model,
    data: Annotated[Path, typer.Argument(help="A folder with a folder of images for each class.")],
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
    net = load(model)
    check_destination(net, output)
    recipe = Recipe.of(net, size, mean, norm, bgr)
    if not (shape := recipe.size):
        raise Error("training needs one size for all images, as in --size 224")
    blobs = [item.removeprefix("before:") for item in freeze or () if item.startswith("before:")]
    frozen = net.select(
        *(item for item in freeze or () if not item.startswith("before:")), before=blobs
    )
    classes = images.scan(data, net.metadata.get("labels", ()))
    training, held_out = images.split(list(classes.values()), seed)
    print(f"input: {recipe}")
    print(
        f"{len(classes)} classes: {len(training)} images to train on, {len(held_out)} to validate"
    )

    def prepare(photo: np.ndarray) -> image.Pixels:
        return recipe.normalize(image.resize(photo, shape))

    samples = [prepare(image.load(path)) for path, _ in training[:: len(training) // 16 + 1]]
    net = _fitted(net, samples, list(classes), seed)
    validation = images.Batches(held_out, prepare, batch_size)
    batches = images.Batches(training, prepare, min(batch_size, len(training)))
    if not epochs:  # Longer epochs, not more: each ends with a validation and a checkpoint.
        epochs, repeats = _EPOCHS, -(-_LEAST_STEPS // (_EPOCHS * len(batches)))
        batches = images.Batches(training * repeats, prepare, min(batch_size, len(training)))
    print(f"accuracy before: {_accuracy(net, validation):.1%}", flush=True)

    # A run resumes only what the same model, data and options began.
    digest = hashlib.sha256(
        repr((recipe, epochs, len(batches), freeze, rate, batch_size, seed)).encode()
    )
    digest.update(repr([(p.name, p.stat().st_size, y) for p, y in training]).encode())
    for array in jax.tree.leaves(net):
        digest.update(np.asarray(array).tobytes())
    checkpoints = Path(f"{output}.checkpoints", digest.hexdigest()[:16])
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
    save(Net(unpack(net)[0], {**unpack(net)[1], **unpack(logits)[1]}), output)
    with located(labels := labels_path(output)):
        labels.write_text("".join(f"{name}\n" for name in classes), encoding="utf-8")
        shutil.rmtree(checkpoints.parent)
    print(f"accuracy after: {_accuracy(load(output), validation):.1%}, from the saved file")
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
    shape = (1, *x.shape) if graph.tensors else x.shape
    metadata = tuple((net.metadata | {"labels": tuple(labels)}).items())
    return Net(replace(graph, input_shapes=(shape,), metadata=metadata), weights)


def _loss(net: Net, batch: Any) -> tuple[Array, dict[str, Array]]:
    xs, labels = batch
    logits = jax.vmap(net)(xs).reshape(len(xs), -1)
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[1]), _SMOOTHING)
    losses = optax.softmax_cross_entropy(logits, targets)
    return losses.mean(), {"accuracy": logits.argmax(1) == labels}


def _accuracy(net: Net, batches: images.Batches) -> float:
    run = net.compile()
    return float(np.mean([np.argmax(run(x)) == y for batch in batches for x, y in zip(*batch)]))
