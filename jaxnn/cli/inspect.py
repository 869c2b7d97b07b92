"""`jaxnn inspect`."""

import json

from jaxnn.cli import arguments
from jaxnn.cli.models import summary_at
from jaxnn.core import signatures
from jaxnn.errors import located
from jaxnn.files import read_graph


def inspect(args: arguments.Inspect) -> None:
    graph = read_graph(args.model)
    with located(args.model):
        graph = graph if args.signature is None else signatures.select(graph, args.signature)
    summary = summary_at(graph, args.size, args.shape)
    print(json.dumps(summary.to_dict()) if args.as_json else summary)
