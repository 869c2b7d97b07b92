"""Conversions that trace a net: to TFLite, and to the same format with its preprocessing."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxnn.convert.from_jax import traced
from jaxnn.convert.to_ncnn import to_ncnn
from jaxnn.core import Dialect, Graph, Model, NetWeights
from jaxnn.core.execution import declared_feeds, execute
from jaxnn.core.signatures import alone
from jaxnn.errors import Error, printable, quoted
from jaxnn.net import Net, derive, unpack
from jaxnn.passes.cut import before_selection


def converted(graph: Graph, weights: NetWeights, target: Dialect) -> Model:
    if graph.dialect == target:
        return graph, weights
    graph = alone(graph).with_metadata(**graph.dialect.conventions(graph) | dict(graph.metadata))
    return to_tflite(graph, weights, target) if target.batch_shape else to_ncnn(graph, weights)


def to_tflite(graph: Graph, weights: NetWeights, target: Dialect) -> Model:
    """In floats. Each array gains a leading 1, and an image has its channels last."""
    if unknown := [name for name, shape in zip(graph.inputs, graph.input_shapes) if not shape]:
        raise Error(
            f"TFLite needs a shape for the input {quoted(unknown)}: use `jaxnn convert --size`"
        )
    graph, weights = graph.dialect.quantizer.dequantize(graph, weights)
    if (before := before_selection(graph)) != list(graph.outputs):
        ends = " ".join(f"--end {printable(name)}" for name in before)
        raise Error(
            f"tflite has no counterpart of ncnn's detection layers. To convert what comes before, "
            f"use `jaxnn convert {ends}`, or net.cut({before})"
        )

    def outer(x: Array) -> Array:
        return (jnp.moveaxis(x, 0, -1) if x.ndim > 2 else x)[None]

    def function(arrays: dict[str, Array]) -> dict[str, Array]:
        feeds = {
            name: jnp.moveaxis(x[0], -1, 0) if x.ndim > 3 else x[0] for name, x in arrays.items()
        }
        return dict(zip(graph.outputs, map(outer, execute(graph, weights, feeds, graph.outputs))))

    examples = {name: jax.eval_shape(outer, x) for name, x in declared_feeds(graph).items()}
    return traced(
        function, [examples], Graph(graph.source, target, metadata=graph.metadata), weights=weights
    )


def with_preprocessing(net: Net, mean: Sequence[float], norm: Sequence[float], *, bgr: bool) -> Net:
    """A net that takes RGB pixels from 0 to 255, in floats, and does the rest itself."""
    graph, weights = unpack(net)
    (name,), (example,) = graph.inputs, declared_feeds(graph).values()
    axis = -3 if graph.dialect.is_channels_first(graph, name) else -1

    def function(pixels: dict[str, Array]) -> dict[str, Array]:
        x = jnp.moveaxis(pixels[name], axis, -1)
        x = ((x[..., ::-1] if bgr else x) - jnp.array(mean)) * jnp.array(norm)
        return net({name: jnp.moveaxis(x, -1, axis)})

    plain = graph.with_metadata(mean=(0.0,), norm=(1.0,), order="rgb").metadata
    empty = Graph(graph.source, graph.dialect, metadata=plain)
    baked, arrays = traced(function, [{name: example}], empty)
    rest = {key: getattr(graph, key) for key in ("origin", "signatures", "siblings", "ties")}
    return derive(net, replace(baked, **rest), {**weights, **arrays})
