"""`jaxnn.optimize`."""

from dataclasses import replace

from jaxnn.core import Graph, Model, NetWeights, Shape
from jaxnn.errors import Error, located
from jaxnn.inspection.summary.tracing import trace
from jaxnn.net import Net, derived, unpack
from jaxnn.passes.optimize import simplified


def optimize(net: Net) -> Net:
    """A new net with the same results, inputs and outputs, and with fewer layers.

    It folds BatchNorm, Scale, Bias, padding and constant arithmetic into their neighbours, fuses
    activations, and removes dead and idle layers and pairs of transposes. Quantised layers stay.

    >>> tidy = jaxnn.optimize(net)
    >>> tidy.outputs, bool(jnp.allclose(tidy(x), net(x)))
    (('prob',), True)
    """
    if not isinstance(net, Net):
        raise Error(f"can only optimise a jaxnn.Net, not {type(net).__name__}")
    return derived(*optimized(*unpack(net)))


def optimized(graph: Graph, weights: NetWeights) -> Model:
    with located(graph.source):
        (main, *others), arrays = zip(
            *(simplified(each, weights, _fixed_shapes(each)) for each in (graph, *graph.siblings))
        )
    # Each entry point's result has its siblings' weights as they were, so only its own count.
    pairs = zip((main, *others), arrays)
    own = {n.name: each[n.name] for entry, each in pairs for n in entry.nodes if n.name in each}
    return replace(main, siblings=tuple(others)), own


def _fixed_shapes(graph: Graph) -> dict[str, Shape]:
    """Nothing may come to depend on a size that the file leaves free."""
    if any(-1 in graph.tensor(name).signature for name in graph.inputs):
        return {}
    return trace(graph, ()).shapes
