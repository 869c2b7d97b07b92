"""Which layers of an int8 net lose most."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnn.core import Layout, NetWeights, Op, Tensor, Weights, calling, stepping
from jaxnn.core.execution import Value
from jaxnn.errors import located, require
from jaxnn.net import Net, unpack
from jaxnn.passes.logits import up_to_logits
from jaxnn.quantization import effects
from jaxnn.quantization.quantize import check_int8

_PROBES = 4


class LayerLoss(NamedTuple):
    """What rounding in one layer costs, as root mean squares."""

    layer: str
    own_error: float
    """In the layer's output, as a fraction of that output."""
    output_error: float
    """In the net's outputs if only this layer were int8, as a fraction of their deviation."""


@dataclass(frozen=True, kw_only=True)
class Rounding(Op):
    """For `Quantizer.separate`: the float layer, with weights that are rounded already.

    Unlike an integer layer, which has its scales compiled in, it needs no program of its own.
    """

    inputs: tuple[Tensor | None, ...]
    result: Tensor | None


def layer_losses(
    net: Net, samples: Iterable[Any], *, seed: int = 0, reference: Net | None = None
) -> list[LayerLoss]:
    """The int8 layers of a net, the costliest first. Those are the ones to keep in float.

    Gradients carry each layer's error to the logits, or to the inputs of a detection layer. That
    is exact to first order, and takes a few backward passes however many layers there are. The
    reference is the weights that the net holds: the float ones if it is fresh from `quantize`.
    Those of the scheme "int4" are rounded already, so give the float net as `reference`.

    >>> losses = layer_losses(jaxnn.quantize(net, xs, method="minmax"), xs)
    >>> sorted(each.layer for each in losses)
    ['conv1', 'conv2', 'hidden', 'logits']
    """
    check_int8(net.graph)
    int8, weights = unpack(net)
    with located(int8.source):
        (graph, rounded), (floats, own) = int8.dialect.quantizer.separate(
            up_to_logits(int8), weights
        )
        own = _of_reference(own, reference) if reference else own
        stepper, rng = stepping.Stepper(floats, own), np.random.default_rng(seed)
        twins = {
            node.name: node.op
            for node in graph.nodes
            if isinstance(node.op, Rounding) or graph.dialect.quantizer.rounds(node.op)
            if graph.int8_blobs.isdisjoint(node.inputs + node.outputs)
        }
        nodes = [node for node in stepper.nodes if node.name in twins]
        sums = {node.outputs[0]: np.zeros(3) for node in nodes}
        for count, start in enumerate(stepper.starts(calling.each(int8, samples)), 1):  # noqa: B007
            blobs, errors = stepper.forward(start, keep=True), {}
            for name, inputs, blob in ((n.name, n.inputs, n.outputs[0]) for n in nodes):
                xs, y = [blobs[x] for x in inputs], blobs[blob]
                twin = _twin(twins[name], stepper.ops[name], rounded.get(name, {}), xs)
                errors[blob] = error = _flat(twin.to(y.layout)) - (exact := _flat(y.data))
                sums[blob][:2] += _dot(error, error), _dot(exact, exact)
            ys = effects.real_outputs(stepper, blobs)
            sizes = {name: y.std() if y.size > 1 else abs(y).sum() for name, y in ys.items()}
            spreads = {name: size * len(ys) ** 0.5 + 1e-12 for name, size in sizes.items()}
            for _ in range(_PROBES):
                for blob, gradient in stepper.backward(blobs, effects.direction(ys, spreads, rng)):
                    if blob in errors:
                        sums[blob][2] += _dot(_flat(gradient), errors[blob]) ** 2 / _PROBES
    losses = (
        LayerLoss(node.name, (error / max(exact, 1e-30)) ** 0.5, (effect / count) ** 0.5)
        for node in nodes
        for error, exact, effect in [sums[node.outputs[0]].tolist()]
    )
    return sorted(losses, key=lambda loss: -loss.output_error)


def _of_reference(weights: NetWeights, reference: Net) -> NetWeights:
    _, theirs = unpack(reference)
    theirs = {layer: theirs.get(layer, own) for layer, own in weights.items()}
    shapes = (jax.tree.map(np.shape, each) for each in (theirs, dict(weights)))
    require(next(shapes) == next(shapes), "has other weights than its `reference`")
    return theirs


def _flat(x: Any) -> np.ndarray:
    return np.asarray(x).ravel()


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    """BLAS would leave its threads spinning beside XLA's."""
    return float(np.einsum("i,i", a, b))


def _twin(op: Op, in_floats: Op, weights: Weights, inputs: Sequence[Value]) -> Value:
    if not isinstance(op, Rounding):
        return stepping.layer(op, weights, inputs)[0]
    xs = list(map(_rounded, inputs, op.inputs))
    return _rounded(stepping.layer(in_floats, weights, xs)[0], op.result)


def _rounded(x: Value, t: Tensor | None) -> Value:
    if not (t and t.quantized):
        return x
    x = Value.of(x.to(Layout.FILE)) if np.ndim(t.scale) else x
    low, high = map(t.real, t.limits())
    return effects.rounded(x, low, high, t.scale)
