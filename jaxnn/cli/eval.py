"""`jaxnn eval`."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from jaxnn.cli.flags import with_flags
from jaxnn.cli.options import Anchors, Bgr, LabelsFile, Mean, Norm, Size, Task, described
from jaxnn.errors import printable, require
from jaxnn.files import load
from jaxnn.inspection import tables
from jaxnn.tasks import evaluation, settling
from jaxnn.tasks.evaluation import figures_in
from jaxnn.tasks.task import Report

Split = StrEnum("Split", ["train", "val", "test"])
_MOST_COLUMNS = 20


def eval(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="MODEL... DATA", help="One or more models, and then a dataset."),
    ],
    size: Size = None,
    mean: Mean = None,
    norm: Norm = None,
    bgr: Bgr = False,
    task: Task = None,
    labels: LabelsFile = None,
    anchors: Anchors = None,
    split: Annotated[Split, typer.Option(help="Which, if the dataset has splits.")] = Split["val"],
    runtime: Annotated[
        bool, typer.Option("--runtime", help="Run each model in ncnn or LiteRT.")
    ] = False,
    rank: Annotated[
        bool,
        typer.Option("--rank-preprocessing", help="Try the usual means, norms and channel orders."),
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a JSON list, for scripts.")
    ] = False,
) -> None:
    """Measure models side by side: accuracy, mAP, mIoU or PSNR."""
    *models, data = paths
    require(models, "give a model and then a dataset, as in `jaxnn eval MODEL DATA`")
    nets = [described(load(model), mean, norm, bgr, task, labels, anchors) for model in models]
    reports: list[Report] = []
    for model, net in zip(models, nets):
        predictor = evaluation.predictor_for(net, size, runtime=runtime)
        dataset = evaluation.dataset_for(predictor, data, split.value)
        predictor = predictor if rank else settling.ready_for(predictor, dataset)
        how = "" if rank else f"input: {predictor.preprocessing}; "
        print(f"{printable(model)}: {how}task: {predictor.reading()}", file=sys.stderr)
        if rank:
            for each, report in settling.rank_preprocessing(predictor, dataset):
                reports.append(
                    {"model": str(model), "options": with_flags(each.as_arguments()), **report}
                )
        else:
            reports.append({"model": str(model), **evaluation.measure(predictor, dataset)})
    if as_json:
        print(json.dumps(reports, indent=2))
    else:
        details = [] if rank else [*_by_class(reports), *_confusions(reports)]
        print(_overview(reports), *details, sep="\n\n")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return tables.as_text([header, *rows], range(1, len(header)))


def _figures(report: Report, keys: Iterable[str]) -> list[str]:
    return [f"{report[key]:.4f}" if key in report else "" for key in keys]


def _overview(reports: Sequence[Report]) -> str:
    keys = figures_in(*reports)
    rows = (
        [f"{each['model']} {each.get('options', '')}", str(each["photos"]), *_figures(each, keys)]
        for each in reports
    )
    return _table(["model", "photos", *(keys[key].title for key in keys)], rows)


def _by_class(reports: Sequence[Report]) -> Iterator[str]:
    keys, classes = figures_in(*reports), [report.get("classes", {}) for report in reports]
    suffixes = [f" ({n})" for n in range(1, len(reports) + 1)] if reports[1:] else [""]
    if names := dict.fromkeys(name for each in classes for name in each):
        rows = (
            [name, *(text for each in classes for text in _figures(each.get(name, {}), keys))]
            for name in names
        )
        yield _table(["class", *(keys[key].title + end for end in suffixes for key in keys)], rows)


def _confusions(reports: Sequence[Report]) -> Iterator[str]:
    for report in (report for report in reports if "confusion" in report):
        names, counts = report["confusion"]["classes"], report["confusion"]["counts"]
        if len(names) <= _MOST_COLUMNS:
            header = ["true \\ guessed", *(name[:8] for name in names), "other"]
            rows = ([name, *map(str, row)] for name, row in zip(names, counts))
            yield f"{printable(report['model'])}\n{_table(header, rows)}"
