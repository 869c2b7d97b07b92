"""Variable tensors, in which LSTMs and their like keep their state, as blobs of the graph."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from jaxnn.core import Builder, Graph, Names, Node, Op, Source, Variable, rewrite
from jaxnn.ops.tflite.declaration import Operator
from jaxnn.ops.tflite.variables import Unassigned


@lru_cache(maxsize=16)
def with_state(graph: Graph) -> Graph:
    state, names = list(graph.state), Names(v.name for v in graph.state)

    def explicit(builder: Builder, node: Node) -> Node:
        if not isinstance(node.op, Operator):
            return node
        op: Any = node.op
        pending, inputs, outputs = iter(node.inputs), [], list(node.outputs)
        for index, tensor in enumerate(op.operands):
            if tensor and tensor.source is Source.COMPUTED:
                inputs.append(next(pending))
            elif tensor and tensor.source is Source.STATE and not op.unsupported:
                name = names.fresh(f"{node.name}/{index}")
                tensor = replace(tensor, source=Source.COMPUTED, variable=name)
                inputs += builder.add(Unassigned(operands=(), results=(tensor,)), name=name)
                outputs.append(builder.names.fresh(name))
                state.append(Variable(name, inputs[-1], outputs[-1]))
                op = op.with_operand(index, source=Source.COMPUTED, variable=name)
                op = replace(op, results=(*op.results, tensor), num_outputs=len(outputs))
        return replace(node, op=op, inputs=tuple(inputs), outputs=tuple(outputs))

    return replace(rewrite(graph, {}, explicit)[0], state=tuple(state))


def needs_state(op: Op) -> bool:
    """One that takes a whole sequence is also of use if it starts from zero."""
    if not isinstance(op, Operator) or "SEQUENCE" in op.kind:
        return False
    return any(t and t.source is Source.STATE for t in op.operands)
