"""Running a graph one layer at a time, for a job that looks at every blob of a few samples.

Such a job would wait longer for XLA to compile the whole graph than for the results. Here each
layer is a small program, which like layers share, also in later jobs and other nets.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnn.core import calling, staging
from jaxnn.core.execution import Value, apply_to_values, run_subgraph
from jaxnn.core.graph import Graph
from jaxnn.core.op import Feeds, Op
from jaxnn.core.weights import NetWeights, Weights
from jaxnn.errors import located
from jaxnn.layers import cpu
from jaxnn.layers.promotion import standard_promotion

Blobs = dict[str, Value]
Visit = Callable[[str, Value], Value]


class Stepper:
    """For a graph in floats. `names` are blobs to compute besides its outputs."""

    def __init__(self, graph: Graph, weights: NetWeights, names: Sequence[str] = ()) -> None:
        self.graph, self._names = graph, (*graph.outputs, *names)
        self.nodes, _ = graph.between((), self._names)
        self._weights = jax.device_put({n.name: dict(weights.get(n.name, {})) for n in self.nodes})
        self.ops = {n.name: graph.dialect.quantizer.float_op(n.op) for n in self.nodes}
        self._last = {name: n.name for n in self.nodes for name in (*n.outputs, *n.inputs)}
        self._shapes: dict[str, Any] = {}
        if not any(n.op.unsupported for n in self.nodes):
            declared = dict(zip(graph.inputs, graph.input_shapes))
            self._shapes[repr(sorted(declared.items()))] = declared

    def starts(self, samples: Iterable[Feeds], first: int = 0) -> Iterator[Blobs]:
        """The inputs as the layers take them. A batch in place of a sample gives several."""
        graph = self.graph
        for index, feeds in enumerate(samples, first):
            key = repr(sorted(jax.tree.map(np.shape, dict(feeds)).items()))
            with located(f"sample {index}"):
                if key not in self._shapes:
                    self._shapes[key] = self._taken(feeds)
            rows = {name: self._rows(name, x, self._shapes[key][name]) for name, x in feeds.items()}
            empty = dict.fromkeys(graph.caches, Value.of(jnp.zeros(0)))
            for row in range(max(map(len, rows.values()), default=1)):
                yield empty | {name: xs[row % len(xs)] for name, xs in rows.items()}

    def _taken(self, feeds: Feeds) -> dict[str, Any]:
        """The shapes that the layers get for these feeds, if they take them."""
        shapes = {}

        def run(graph: Graph, feeds: Feeds) -> list[Value]:
            shapes.update({name: Value.of(x).data.shape for name, x in feeds.items()})
            return list(map(Value.of, run_subgraph(graph, self._weights, feeds, self._names)))

        def call(feeds: Feeds) -> list[Value]:
            return self.graph.dialect.call(
                self.graph, run, staging.unmarked(feeds), self._names, None
            )

        with calling.explained(self.graph, feeds, self._names), standard_promotion():
            jax.eval_shape(call, staging.marked(self.graph, feeds))
        return shapes

    def _rows(self, name: str, feed: Any, shape: Any) -> list[Value]:
        x = np.array(self.graph.tensor(name).accept(name, (value := Value.of(feed)).data))
        hold: Any = (
            np.asarray if name in self.graph.deciding and staging.is_few(x) else jax.device_put
        )
        rows = x.reshape(-1, *shape) if x.size else [x]
        return [replace(value, data=hold(row)) for row in rows]

    def forward(self, start: Blobs, visit: Visit | None = None, *, keep: bool = False) -> Blobs:
        """The outputs, or with `keep` all blobs. `visit` sees each blob, and may change it."""
        blobs = {name: visit(name, x) if visit else x for name, x in start.items()}
        for node in self.nodes:
            if node.inputs or blobs.keys().isdisjoint(node.outputs):
                with located(str(node)):
                    inputs = [blobs[name] for name in node.inputs]
                    results = layer(self.ops[node.name], self._weights[node.name], inputs)
                for name, y in zip(node.outputs, results):
                    if name not in blobs:  # A feed takes precedence.
                        blobs[name] = visit(name, y) if visit else y
            for name in () if keep else {*node.inputs, *node.outputs}:
                if self._last[name] == node.name and name not in self.graph.outputs:
                    del blobs[name]
        return blobs

    def backward(
        self, blobs: Blobs, ends: Mapping[str, Any], layers: Container[str] = ()
    ) -> Iterator[tuple[str, Any]]:
        """From the gradients at some blobs, that at each blob in its layout, the last first.

        Given some `layers`, it gives the gradients of their weights instead.
        """
        gradients = dict(ends)
        for node in (node for node in reversed(self.nodes) if node.inputs):
            given = [gradients.pop(name, None) for name in node.outputs]
            if not (found := [(n, g) for n, g in zip(node.outputs, given) if g is not None]):
                continue
            own, inputs = self._weights[node.name], _marked([blobs[name] for name in node.inputs])
            varied: Weights = own if node.name in layers else {}
            op, fixed = self.ops[node.name], {} if varied else own
            at_weights, at_inputs = _compiled(_pullback)(op, fixed, varied, inputs, given)
            for index, g in at_inputs.items():
                name = node.inputs[index]
                gradients[name] = gradients[name] + g if name in gradients else g
            yield from [(node.name, at_weights)] * bool(varied) if layers else found
        yield from () if layers else gradients.items()


def layer(op: Op, weights: Weights, inputs: Sequence[Value]) -> list[Value]:
    return _unmarked(_compiled(_forward)(op, weights, _marked(inputs)))


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return _jit(function, *cpu.compiler_options().items())


@cache
def _jit(function: Callable[..., Any], *options: tuple[str, Any]) -> Callable[..., Any]:
    # LLVM's higher levels take half as long again to compile, and gain nothing on one layer.
    quick = {"xla_backend_optimization_level": 1} if options else {}
    return jax.jit(function, static_argnums=0, compiler_options=dict(options) | quick)


def _marked(values: Sequence[Value]) -> list[Any]:
    """What is computed from shapes alone stays known, since other shapes may follow from it."""
    return [
        replace(x, data=staging.Known(x.data.tobytes(), x.data.dtype, x.data.shape))
        if isinstance(x.data, np.ndarray)
        else x
        for x in values
    ]


def _unmarked(values: Sequence[Value]) -> list[Value]:
    data = staging.unmarked({str(index): x.data for index, x in enumerate(values)})
    return [Value(y, x.layout, x.batched) for x, y in zip(values, data.values())]


@standard_promotion()
def _forward(op: Op, weights: Weights, inputs: Sequence[Value]) -> list[Value]:
    # With nothing to fuse with, only a depthwise convolution gains from its form for the CPU.
    is_dense = any(w.ndim > 2 and w.shape[-2] > 1 for w in weights.values())
    with cpu.disabled() if is_dense else nullcontext():
        return _marked(apply_to_values(op, weights, _unmarked(inputs), jnp.float32))


@standard_promotion()
def _pullback(
    op: Op, fixed: Weights, varied: Weights, inputs: Sequence[Value], gradients: Sequence[Any]
) -> tuple[Weights, dict[int, Array]]:
    """The gradients of the varied weights, and by their places those of the real inputs."""

    def total(varied: Weights, reals: Mapping[int, Array]) -> Array:
        xs = [replace(x, data=reals.get(index, x.data)) for index, x in enumerate(inputs)]
        pairs = zip(apply_to_values(op, {**fixed, **varied}, _unmarked(xs), jnp.float32), gradients)
        return jnp.sum(jnp.array([(y.data * g).sum() for y, g in pairs if g is not None]))

    arrays = {index: x.data for index, x in enumerate(inputs) if isinstance(x.data, Array)}
    return jax.grad(total, (0, 1))(varied, {i: x for i, x in arrays.items() if x.dtype.kind == "f"})
