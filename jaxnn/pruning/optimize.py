"""`jaxnn.optimize`."""

from dataclasses import replace

from jaxnn.core import Graph, Shape
from jaxnn.errors import Error, located
from jaxnn.inspection.summary.tracing import trace
from jaxnn.net import Net, derive, live_layers, unpack
from jaxnn.passes.memory import reordered
from jaxnn.passes.optimize import simplified


def optimize(net: Net) -> Net:
    """A new net with the same results, inputs and outputs, and with fewer layers.

    It folds BatchNorm, Scale, Bias, padding and constant arithmetic into their neighbours, fuses
    activations, and removes dead and idle layers and pairs of transposes. Quantised layers stay,
    and so do those of `with_trainable` and, in training mode, BatchNorm. It then reorders the
    layers, quantised or not, if that lowers the RAM that `net.summary()` reports.

    >>> tidy = jaxnn.optimize(net)
    >>> tidy.outputs, bool(jnp.allclose(tidy(x), net(x)))
    (('prob',), True)
    """
    if not isinstance(net, Net):
        raise Error(f"can only optimise a jaxnn.Net, not {type(net).__name__}")
    (graph, weights), kept = unpack(net), live_layers(net)
    with located(graph.source):
        entries = graph, *graph.siblings
        (main, *others), arrays = zip(
            *(simplified(each, weights, _fixed_shapes(each), kept) for each in entries)
        )
    # Each entry point's result has its siblings' weights as they were, so only its own count.
    pairs = zip((main, *others), arrays)
    own = {n.name: each[n.name] for entry, each in pairs for n in entry.nodes if n.name in each}
    main = reordered(main, trace(main, ()).shapes)
    return derive(net, replace(main, siblings=tuple(others)), own)


def _fixed_shapes(graph: Graph) -> dict[str, Shape]:
    """Nothing may come to depend on a size that the file leaves free."""
    if any(-1 in graph.tensor(name).signature for name in graph.inputs):
        return {}
    return trace(graph, ()).shapes
