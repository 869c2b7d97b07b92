"""`jaxnn quantize`."""

import sys
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer

from jaxnn import formats, int8
from jaxnn.cli.destination import Output, check_table, destination
from jaxnn.cli.options import Bgr, LabelsFile, Mean, Model, Norm, Size, Task, Val, described
from jaxnn.cli.process import use_a_device_for_each_core
from jaxnn.cli.samples import Samples
from jaxnn.errors import Error, located, printable, require
from jaxnn.files import files_of, load, save
from jaxnn.loaders import arrays
from jaxnn.net import Net, unpack
from jaxnn.passes.logits import smooth_part
from jaxnn.quantization import quantize as library
from jaxnn.quantization.distillation import BATCH_SIZE, STEPS
from jaxnn.tasks.datasets.dataset import Dataset
from jaxnn.tasks.evaluation import dataset_for, headline, measure, predictor_for
from jaxnn.tasks.prediction import Predictor

Method = StrEnum("Method", ["minmax", "percentile", "kl"])

_REPORT_SAMPLES, _REPORT_LAYERS = 8, 8
_MOST_OF_A_DATASET = 500


def quantize(
    model: Model,
    output: Output,
    images: Annotated[
        list[Path] | None,
        typer.Argument(help="A dataset, photos like those in use, or .npy or .npz inputs."),
    ] = None,
    method: Annotated[Method, typer.Option(help="How much of each range to cover.")] = Method["kl"],
    keep_float: Annotated[
        list[str] | None, typer.Option(help="A pattern of layer names. It can be repeated.")
    ] = None,
    distill: Annotated[
        bool, typer.Option("--distill", help="Then tune it toward the float model's outputs.")
    ] = False,
    steps: Annotated[int, typer.Option(min=1, help="How long --distill trains.")] = STEPS,
    table: Annotated[
        Path | None, typer.Option(help="A table of ncnn2table's, to use instead of calibrating.")
    ] = None,
    save_table: Annotated[Path | None, typer.Option(help="Also write the scales here.")] = None,
    size: Size = None,
    mean: Mean = None,
    norm: Norm = None,
    bgr: Bgr = False,
    task: Task = None,
    labels: LabelsFile = None,
    val: Val = None,
) -> None:
    """Make an int8 model for ncnn, and list the layers that lose most."""
    use_a_device_for_each_core(BATCH_SIZE if distill else 1)
    net = described(load(model), mean, norm, bgr, task, labels)
    with located(model):
        library.check_quantizable(unpack(net)[0])
    with located(output):
        if formats.by_name(output) != unpack(net)[0].dialect:
            raise Error("int8 is made for ncnn, so the name must end in .param")
    if not images and (distill or not table):
        raise Error("give some images, as in `jaxnn quantize MODEL photos/ -o OUT.param`")
    if save_table:
        check_table(net, output, save_table)
    with destination(net, output):
        predictor = predictor_for(net, size)
        samples, validation = _data(predictor, images, val) if images else (None, None)
        if validation:
            print(headline(measure(predictor, validation), "before"), flush=True)
        source: Any = {"table": table} if table else {"samples": samples, "method": method.value}
        result = library.quantize(net, keep_float=keep_float or (), **source)
        graph = unpack(result)[0]
        count = sum(graph.dialect.quantizer.is_quantized(node.op) for node in graph.nodes)
        print(f"{count} of {len(graph.nodes)} layers are int8", flush=True)
        if samples:
            # Distilling holds out every eighth, so these also show what it does for other images.
            indices = range(7, len(samples), 8) or range(len(samples))
            shown = [samples[index] for index in indices[:_REPORT_SAMPLES]]
            _list_losses(result, shown)
            print(f"output error: {_output_error(result, net, shown):.2%}", flush=True)
            if distill:
                result = int8.distill(result, net, samples, steps=steps)
                print(f"output error after distilling: {_output_error(result, net, shown):.2%}")
        save(result, output)
        if save_table:
            int8.save_table(result, save_table)
        if validation:
            after = measure(predictor_for(load(output), size), validation)
            print(f"{headline(after, 'after')}, from the saved file")
        print(f"saved {', '.join(map(printable, filter(None, [*files_of(output), save_table])))}")


def _data(
    predictor: Predictor, inputs: Sequence[Path], val: Path | None
) -> tuple[Samples, Dataset | None]:
    """What to calibrate on and, if the inputs are a dataset for the model, what to measure on."""
    is_index = inputs[0].suffix.lower() in (".yaml", ".yml", ".json")
    samples = None if is_index else Samples.of(predictor.net, inputs)
    if samples and all(map(arrays.holds_arrays, samples.paths)):
        return samples, None
    how, letterbox, validation = predictor.preprocessing, False, None
    print(f"input: {how}", file=sys.stderr)
    paths = samples.paths if samples else []
    try:
        letterbox = bool(predictor.reading().decode and predictor.reading().letterbox)
        require(val or not inputs[1:], "the photos are not one dataset")
        validation = dataset_for(predictor, val or inputs[0], "val")
        measure(predictor, validation.thinned(1))
        if is_index or not val:
            training = dataset_for(predictor, inputs[0], "train").thinned(_MOST_OF_A_DATASET)
            paths = [path for path, _ in training.examples]
    except Error as error:
        if is_index or val:
            raise
        print(f"only the outputs are compared: {printable(error)}", file=sys.stderr)
        validation = None
    return Samples(paths, how, letterbox), validation


def _list_losses(net: Net, samples: Sequence[Any]) -> None:
    losses = int8.layer_losses(net, samples)[:_REPORT_LAYERS]
    print("\nThe layers that lose most, and which --keep-float NAME leaves in float:")
    print("  at the net's output   at its own   layer")
    for layer, own, effect in losses:
        print(f"  {effect:19.2%}   {own:10.2%}   {printable(layer)}")
    print()


def _output_error(net: Net, reference: Net, samples: Sequence[Any]) -> float:
    """The root mean square, as a fraction of the deviation of the logits or the like."""
    names = smooth_part(unpack(net)[0]).outputs

    def outputs(model: Net) -> list[Any]:
        graph, weights = unpack(model)
        run = Net(smooth_part(graph), weights).compile(outputs=names)
        return [jax.tree.leaves(run(sample)) for sample in samples]

    errors = []
    for ours, theirs in zip(zip(*outputs(net)), zip(*outputs(reference))):
        y, expected = (np.concatenate([np.ravel(x) for x in each]) for each in (ours, theirs))
        errors.append(np.mean((y - expected) ** 2) / (expected.var() + 1e-12))
    return float(np.sqrt(np.mean(errors)))
