"""`jaxnn quantize`."""

import fnmatch
import glob
import math
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxnn import formats, int8
from jaxnn.cli import arguments
from jaxnn.cli.destination import check_table, destination
from jaxnn.cli.models import described
from jaxnn.cli.process import keep_only_slow_programs, use_a_device_for_each_core
from jaxnn.convert.retracing import with_preprocessing
from jaxnn.core import Graph
from jaxnn.core.forms import Convert
from jaxnn.data.datasets.files import reading_once
from jaxnn.data.kinds import PHOTOS
from jaxnn.errors import Error, located, printable
from jaxnn.files import files_of, load, save
from jaxnn.net import Net
from jaxnn.quantization import quantize as library
from jaxnn.tasks.evaluation import headline, measure, predictor_for
from jaxnn.tasks.samples import Samples, for_inputs, output_error, samples_and_dataset
from jaxnn.training.distillation import BATCH_SIZE, held_out

_REPORT_SAMPLES, _REPORT_LAYERS, _NAME_WIDTH = 8, 8, 60


@reading_once()
def quantize(args: arguments.Quantize) -> None:
    use_a_device_for_each_core(BATCH_SIZE if args.distill else 1)
    keep_only_slow_programs()
    net = described(load(args.model), args)
    options: Any = {
        "method": args.method.value,
        "keep_float": args.keep_float or (),
        "table": args.table,
    }
    options |= {"scheme": args.scheme.value, "io_type": args.io_type.value}
    with located(args.model):
        library.checked_options(graph := net.graph, **options)
        if args.save_table:
            library.checked_options(graph, **options | {"table": args.save_table})
    with located(args.output):
        if formats.by_name(args.output) != graph.dialect:
            suffix = graph.dialect.suffixes[0]
            raise Error(f"int8 keeps the format, so the name must end in {suffix}")
    if not args.images and (
        args.distill or not (args.table or args.scheme in ("dynamic", "weights"))
    ):
        raise Error(
            f"give some images, as in `jaxnn quantize MODEL photos/ -o OUT{args.output.suffix}`"
        )
    if args.save_table:
        check_table(net, args.output, args.save_table)
    with destination(net, args.output):
        net = for_inputs(net, args.size, args.images, args.val) if args.images else net
        predictor = predictor_for(net, args.size)
        samples, validation = (
            samples_and_dataset(predictor, args.images, args.val) if args.images else (None, None)
        )
        if validation:
            print(headline(measure(predictor, validation), "before"), flush=True)
        if samples and samples.preprocessing and args.io_type == "uint8":
            net, samples = _for_bytes(net, samples)
        result = library.quantize(net, None if args.table else samples, **options)
        print(_counts(result.graph, args.scheme), flush=True)
        if samples:
            # Distilling holds out every eighth, so these also show what it does for other images.
            indices = held_out(len(samples))[:_REPORT_SAMPLES]
            shown = replace(samples, paths=[samples.paths[index] for index in indices])
            _list_losses(result, net, shown, args.scheme)
            if args.distill:
                print(f"output error: {output_error(result, net, shown):.2%}", flush=True)
                result = int8.distill(result, net, samples, steps=args.steps)
        save(result, args.output)
        if args.save_table:
            int8.save_table(result, args.save_table)
        saved = predictor_for(load(args.output), args.size)
        if samples:
            fed = replace(shown, preprocessing=shown.preprocessing and saved.preprocessing)
            error = output_error(saved.net, net, shown, fed)
            when = " after distilling" * args.distill
            print(f"output error{when}: {error:.2%}, from the saved file")
        if validation:
            print(f"{headline(measure(saved, validation), 'after')}, from the saved file")
        written = filter(None, [*files_of(args.output), args.save_table])
        print(_sizes(net.graph.dialect.files(Path(net.graph.source)), files_of(args.output)))
        print(f"saved {', '.join(map(printable, written))}")


def _for_bytes(net: Net, samples: Samples) -> tuple[Net, Samples]:
    """The net with its preprocessing built in, if it takes photos, and the samples for that."""
    how = samples.preprocessing
    assert how
    needs_baking = net.graph.dialect.quantizer.needs_baking(net.graph)
    if not needs_baking or len(PHOTOS.among(samples.paths)) < len(samples):
        return net, samples
    print(f"baked in, so that the input is RGB pixels: {how}")
    baked = with_preprocessing(net, how.mean, how.norm, bgr=how.order == "bgr")
    order: Any = "gray" if how.order == "gray" else "rgb"
    raw = replace(how, mean=(0.0,), norm=(1.0,), order=order)
    return baked, replace(samples, preprocessing=raw)


def _counts(graph: Graph, scheme: str) -> str:
    quantizer = graph.dialect.quantizer
    nodes = [node for node in graph.nodes if not isinstance(graph.form(node), Convert)]
    if count := sum(quantizer.is_quantized(node.op) for node in nodes):
        line = f"{count} of {len(nodes)} layers are int8"
    else:
        line = f"{sum(quantizer.rounds(node.op) for node in nodes)} of {len(nodes)} layers have "
        line += "integer weights" if scheme == "int4" else "int8 weights"
    narrow = [
        math.prod(spec.shape)
        for node in nodes
        for spec in node.op.weights()
        if graph.dialect.storage_name(node, spec) == "int4"
    ]
    total = sum(math.prod(spec.shape) for node in nodes for spec in node.op.weights())
    kernels = f"; {len(narrow)} kernels, with {sum(narrow) / total:.0%} of the weights, are int4"
    return line + kernels * bool(narrow)


def _list_losses(net: Net, source: Net, samples: Sequence[Any], scheme: str) -> None:
    losses = int8.layer_losses(net, samples, reference=source if scheme == "int4" else None)
    layers = {node.name for node in source.graph.every_node}
    print("\nThe layers that lose most, and which --keep-float NAME leaves in float:")
    print("  at the net's output   at its own   layer")
    for layer, own, effect in losses[:_REPORT_LAYERS]:
        print(f"  {effect:19.2%}   {own:10.2%}   {shlex.quote(short_name(layer, layers))}")
    print()


def short_name(layer: str, layers: Collection[str]) -> str:
    """The name if it is short, or else a pattern that no other layer fits.

    >>> long = "model/block_1/conv/BiasAdd;model/block_1/conv/Conv2D;model/block_1/conv/bias"
    >>> short_name(long, [long, long.replace("_1", "_2")])
    'model/block_1/conv/BiasAdd;*'
    """
    if len(layer) <= _NAME_WIDTH and layer.isprintable():
        return layer
    parts = re.split(r"(?<=[/;])", layer)
    parts = ["".join(c if c.isprintable() else "?" for c in glob.escape(part)) for part in parts]
    # TensorFlow joins the names of the steps that it has fused, and the first is the layer's own.
    first = layer.partition(";")[0].count("/") + 1
    ends = [(i, j) for i in range(first + 1) for j in range(i + 1, len(parts) + 1)]
    patterns = [f"{''.join(parts[:i])}*{''.join(parts[j:])}" for i, j in ends]
    best = f"{''.join(parts[:first])}*"
    patterns.sort(key=lambda x: (x != best or len(x) > _NAME_WIDTH, len(x)))
    own = (x for x in patterns if fnmatch.filter(layers, x) == [layer])
    return next(own, "".join(parts))


def _sizes(*models: Sequence[Path]) -> str:
    """A model in a bundle has no file of its own."""
    before, after = (sum(x.stat().st_size for x in files if x.is_file()) for files in models)
    comparison = f", {after / before:.0%} of the {before:,} before" if before else ""
    return f"size: {after:,} bytes{comparison}"
