"""`jaxnn prune`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from jaxnn.cli import arguments, training
from jaxnn.cli.destination import destination
from jaxnn.cli.models import described
from jaxnn.cli.process import silence_orbax, use_a_device_for_each_core
from jaxnn.data.datasets.files import reading_once
from jaxnn.errors import Error, located, require, warn
from jaxnn.files import contents, load
from jaxnn.inspection import tables
from jaxnn.inspection.timing import race
from jaxnn.net import Net
from jaxnn.pruning import prune as library
from jaxnn.tasks.evaluation import figures, measure, predictor_for
from jaxnn.tasks.finetuning import recovery, students_plan
from jaxnn.tasks.finetuning.plan import Settings
from jaxnn.tasks.prediction import Predictor
from jaxnn.tasks.runtime import caller, summary_for, whole_feeds
from jaxnn.tasks.samples import for_inputs, output_error, samples_and_dataset
from jaxnn.training import distillation

_REPORT_SAMPLES = 16


@reading_once()
def prune(args: arguments.Prune) -> None:
    library.check_share(args.flops)
    use_a_device_for_each_core(args.batch_size or distillation.BATCH_SIZE)
    silence_orbax()
    net = described(load(args.model), args)
    settings = Settings(
        args.val, args.epochs, None, args.rate, args.batch_size, args.mirror, args.seed
    )
    with destination(net, args.output), training.checkpoints_of(args.output) as checkpoints:
        teacher = library.prepared(net := for_inputs(net, args.size, [args.data], args.val))
        with located(args.output):
            contents(teacher, args.output)  # What cannot be saved is refused before the work.
        samples, validation = samples_and_dataset(
            predictor_for(teacher, args.size), [args.data], args.val
        )
        predictor = Predictor(teacher, size=args.size)
        if plan := validation and recovery.labelled_plan(predictor, args.data, settings):
            validation = plan.validation
            samples = replace(samples, paths=[path for path, _ in plan.training.examples])
        elif how := samples.preprocessing:
            require(how.size, f"{args.model}: {how.NEEDS_SIZE}")

        print(
            f"ranking the channels on {min(len(samples), library.MOST_SAMPLES)} samples", flush=True
        )
        chosen = np.random.default_rng(args.seed).permutation(len(samples)).tolist()
        small = library.prune(teacher, (samples[index] for index in chosen), flops=args.flops)
        if plan:
            own = students_plan(small, plan, args.size, args.data, settings)
            training.introduce(own)
            small = own.train(settings, checkpoints)
        else:
            small = recovery.distilled(small, teacher, samples, settings, checkpoints)
        saved = training.save(small, args.output)

    pair, shown = (net, load(args.output)), distillation.held_out(len(samples))[:_REPORT_SAMPLES]
    # In another format, the saved file takes the samples in another layout.
    small = pair[1] if pair[1].graph.dialect == net.graph.dialect else small
    rows = [("", "before", "after"), *_costs(net, small, samples[0])]
    if validation:
        before, after = (figures(measure(predictor_for(x, args.size), validation)) for x in pair)
        rows += [(title, before[title], after[title]) for title in before]
    else:
        error = output_error(small, teacher, [samples[index] for index in shown])
        rows.append(("output error", "", f"{error:.1%}"))
    print(f"\n{tables.as_text(rows, right=(1, 2))}\n\nsaved {saved}")


def _costs(before: Net, after: Net, sample: Any) -> Sequence[tuple[str, ...]]:
    graph, feeds = before.graph, whole_feeds(before.graph, sample)
    summaries = [summary_for(net, feeds) for net in (before, after)]
    rows = [
        ("parameters", *(f"{each.parameters:,}" for each in summaries)),
        ("MFLOPs", *(f"{(each.flops or 0) / 1e6:,.1f}" for each in summaries)),
    ]
    with TemporaryDirectory() as first, TemporaryDirectory() as second:
        try:
            runs = {
                x: caller(net, feeds, Path(x))() for net, x in [(before, first), (after, second)]
            }
        except Error as error:
            warn(f"its time is not measured: {error}")
            return rows
        times = (f"{seconds * 1e3:.2f}" for seconds in race(runs).values())
    return [*rows, (f"ms in {graph.dialect.runtime.name}", *times)]
