"""The blobs of an ncnn graph that hold int8, and what that does to the layers that read them."""

from collections.abc import Iterable
from dataclasses import replace

import jax
import numpy as np

from jaxnn.core import Feeds, Graph, Op, map_nodes, rules
from jaxnn.ops.ncnn.activation import ReLU
from jaxnn.ops.ncnn.basic import Cast
from jaxnn.ops.ncnn.convolution import Convolving
from jaxnn.ops.ncnn.int8 import REQUANTIZING, Calibrated, Quantizable, int8_padding
from jaxnn.ops.ncnn.quantization import Quantize, Requantize
from jaxnn.ops.ncnn.reshaping import Movement
from jaxnn.ops.ncnn.slicing import Padding

_gives_int8 = rules(
    lambda *_: False,
    {
        Movement | ReLU: lambda _, takes_int8: takes_int8,
        Cast: lambda op, takes_int8: takes_int8 and op.type_from == op.type_to,
        Convolving: lambda op, _: op.int8_mode > REQUANTIZING,
        Quantize | Requantize: lambda *_: True,
    },
)
_on_int8 = rules(
    lambda op: op,
    {
        Calibrated: lambda op: replace(op, takes_int8=True),
        ReLU: lambda op: replace(op, slope=1.0) if op.slope else op,  # ncnn skips a leaky one.
        Padding: lambda op: replace(op, value=int8_padding(op.value)),
    },
)


def is_quantized(op: Op) -> bool:
    return isinstance(op, Quantize | Requantize) or (
        isinstance(op, Quantizable) and op.int8_mode != 0
    )


def int8_blobs(graph: Graph, given: Iterable[str] = ()) -> frozenset[str]:
    """`given` are those that a call gives in int8."""
    found = {*given, *graph.int8_inputs}
    for node in graph.nodes:
        if _gives_int8(node.op, not found.isdisjoint(node.inputs[:1])):
            found.update(node.outputs)
    return frozenset(found)


def as_run(graph: Graph, feeds: Feeds) -> Graph:
    """The graph with each layer in the form for the type of its first input."""
    given = [name for name, x in feeds.items() if jax.tree.leaves(x)[0].dtype == np.int8]
    if not (int8 := int8_blobs(graph, given) if given else graph.int8_blobs):
        return graph
    return map_nodes(
        graph, lambda n: n if int8.isdisjoint(n.inputs[:1]) else replace(n, op=_on_int8(n.op))
    )
