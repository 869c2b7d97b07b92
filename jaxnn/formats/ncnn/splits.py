"""The Splits that a graph needs before ncnn can run it."""

from dataclasses import replace

from jaxnn.core import Builder, Graph, Model, NetWeights
from jaxnn.ops.ncnn.basic import Split


def with_splits(graph: Graph, weights: NetWeights) -> Model:
    """Adds the Splits, since an ncnn blob has one consumer."""
    builder, copies = Builder(graph, weights), dict[str, list[str]]()
    for node in graph.nodes:
        inputs = tuple(copies[name].pop() if name in copies else name for name in node.inputs)
        builder.append(replace(node, inputs=inputs))
        for name in node.outputs:
            if (count := len(graph.consumers[name])) > 1:
                split = replace(Split.of(), num_outputs=count)
                copies[name] = list(builder.add(split, name, name=f"Split_{name}"[-100:]))
    return builder.finish()
