"""`jaxnn convert`."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from jaxnn.cli import arguments
from jaxnn.cli.destination import destination
from jaxnn.cli.models import described, summary_at
from jaxnn.convert.retracing import with_preprocessing
from jaxnn.core import Graph, Shape
from jaxnn.errors import located, printable, require
from jaxnn.files import contents, in_format_of, load
from jaxnn.formats import dialects
from jaxnn.loaders.atomic import write_together
from jaxnn.net import derive, unpack
from jaxnn.pruning.optimize import optimize as optimized
from jaxnn.tasks.listening import takes_sound
from jaxnn.tasks.prediction import Predictor


def convert(args: arguments.Convert) -> None:
    net = described(load(args.model), args)
    embedded = (model := _model_in(args.output)) != args.output
    with nullcontext() if embedded else destination(net, model, same_weights=True):
        net = net.cut(args.end) if args.end else net
        if args.size or args.shape:
            shapes = tuple(summary_at(net.graph, args.size, args.shape).inputs.values())
            net = derive(net, _with_shapes(net.graph, shapes, keeps_batch=not args.shape))
        require(
            not (args.bake and takes_sound(net.graph)),
            f"{args.model}: takes sound, and --bake is for photos",
        )
        how = Predictor(net).preprocessing if args.bake else None
        with located(args.output):
            net = derive(net, *in_format_of(model, *unpack(net)))
            if how:
                print(f"baked in: {how}")
                net = with_preprocessing(net, how.mean, how.norm, bgr=how.order == "bgr")
            before, net = len(net.graph.nodes), optimized(net) if args.optimize else net
            own = files = contents(net, model, args.storage and args.storage.value, strict=True)
            if args.headers or embedded:
                files = net.graph.dialect.headers(unpack(net), own, args.output)
            files = {path: x for path, x in files.items() if not (embedded and path in own)}
            args.output.parent.mkdir(parents=True, exist_ok=True)
            write_together(files)
    result = net if embedded else load(model)
    if args.optimize:
        print(f"optimised: {before} layers became {len(result.graph.nodes)}")
    print(
        f"saved {' and '.join(map(printable, sorted(files, key=lambda path: path != args.output)))}"
    )
    for name, declared in zip(result.inputs, result.input_shapes):
        print(f"input {printable(name)}", declared or "")
    for name in result.outputs:
        print(f"output {printable(name)}")


def _model_in(output: Path) -> Path:
    """For source code, the name of the model that it embeds, which is itself not written."""
    for dialect in dialects(output):
        if output.suffix in dialect.source_suffixes:
            return output.with_suffix(dialect.suffixes[0])
        if output.name.endswith(dialect.suffixes):
            break
    return output


def _with_shapes(graph: Graph, shapes: tuple[Shape | None, ...], *, keeps_batch: bool) -> Graph:
    """Sizes that were free are no longer."""
    types = []
    for name, t in graph.input_types:
        rest = dict(zip(graph.inputs, shapes)).get(name) or t.shape
        is_free = keeps_batch and t.first_axis_is_free
        types.append((name, replace(t, signature=(-1, *rest[1:]) if is_free else ())))
    return replace(graph, input_shapes=shapes, input_types=tuple(types))
