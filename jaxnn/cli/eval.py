"""`jaxnn eval`."""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxnn.cli import arguments
from jaxnn.cli.flags import with_flags
from jaxnn.cli.models import described
from jaxnn.cli.notices import counter
from jaxnn.errors import printable
from jaxnn.files import load
from jaxnn.inspection.tables import as_text
from jaxnn.tasks import evaluation, reporting, settling, summary
from jaxnn.tasks.probing import with_front_end
from jaxnn.tasks.summary import Table
from jaxnn.tasks.task import Report

_MOST_COLUMNS = 20


def eval(args: arguments.Eval) -> None:
    *models, data = args.paths
    if args.report is not None:
        reporting.check_path(args.report)
    nets = [with_front_end(described(load(model), args), data) for model in models]
    reports: list[Report] = []
    entries: list[reporting.Entry] = []
    for model, net in zip(models, nets):
        predictor = evaluation.predictor_for(net, args.size, runtime=args.runtime)
        dataset = evaluation.dataset_for(predictor, data, args.split.value)
        predictor = predictor if args.rank else settling.ready_for(predictor, dataset)
        how = "" if args.rank else f"input: {predictor.preprocessing}; "
        print(f"{printable(model)}: {how}task: {predictor.reading()}", file=sys.stderr)
        if args.rank:
            for each, found in settling.rank_preprocessing(predictor, dataset):
                reports.append(
                    {"model": str(model), "options": with_flags(each.as_arguments()), **found}
                )
        else:
            with counter(f"runs, for {len(dataset.examples)} examples") as count:
                found = {
                    "model": str(model),
                    **evaluation.examine(predictor.counted(count), dataset),
                }
            reports.append(evaluation.as_data(found))
            entries += [reporting.Entry(predictor, dataset, found)] if args.report else []
    if args.as_json:
        print(json.dumps(reports, indent=2))
    else:
        tables = [summary.overview(reports), *([] if args.rank else _details(reports))]
        print(*map(_as_text, tables), sep="\n\n")
    if args.report:
        reporting.write(Path(args.report), entries)
        print(f"saved {printable(args.report)}", file=sys.stderr)


def _details(reports: Sequence[Report]) -> Iterator[Table]:
    yield from summary.figures_by_class(reports)
    for report in reports:
        for table in summary.rates_by_class(report):
            yield table._replace(caption=", ".join(filter(None, [report["model"], table.caption])))
        if "confusion" in report:
            rows, columns, counts = summary.confusion(report)
            if len(rows) <= _MOST_COLUMNS:
                header = ["true \\ guessed", *(name[:8] for name in columns)]
                yield Table(header, [[name, *map(str, row)] for name, row in zip(rows, counts)])


def _as_text(table: Table) -> str:
    text = as_text([table.header, *table.rows], range(1, len(table.header)))
    return f"{printable(table.caption)}\n{text}" if table.caption else text
