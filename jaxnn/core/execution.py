"""Runs a graph on weights and inputs, and keeps track of each blob's layout."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxnn.core import forms, staging
from jaxnn.core.graph import Graph
from jaxnn.core.node import Node
from jaxnn.core.op import Batch, Feeds, Layout, Op
from jaxnn.core.weights import NetWeights, Weights
from jaxnn.errors import Error, quoted
from jaxnn.layers import cpu
from jaxnn.layers.promotion import standard_promotion
from jaxnn.layers.shapes import Shape


class LayerError(Error):
    """A layer cannot take the shapes that reach it."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Value:
    """A blob while a graph runs."""

    data: Array
    layout: Layout = field(metadata={"static": True})
    batched: bool = field(metadata={"static": True})

    @classmethod
    def of(cls, value: Array | Batch, layout: Layout = Layout.FILE) -> "Value":
        if isinstance(value, Batch):
            return cls(value.data, layout, batched=True)
        return cls(value, layout, batched=False)

    @property
    def shape(self) -> Shape:
        """The shape of one sample, in the file's order."""
        return self.layout.file_shape(self.data.shape[1:] if self.batched else self.data.shape)

    def to(self, layout: Layout) -> Array:
        return self.layout.convert(self.data, layout, batched=self.batched)

    def reshaped(self, shape: Shape) -> "Value":
        if shape == self.shape:
            return self
        data = self.to(Layout.FILE).reshape((len(self.data), *shape) if self.batched else shape)
        return Value(data, Layout.FILE, self.batched)


def execute(
    graph: Graph,
    weights: NetWeights,
    feeds: Feeds,
    names: Sequence[str],
    dtype: DTypeLike | None = None,
) -> list[Array]:
    """The named blobs in the file's layout, computed from the feeds in the given float type."""
    return [value.to(Layout.FILE) for value in _call(graph, weights, feeds, names, dtype)]


def check_dtype(graph: Graph, dtype: Any) -> None:
    """Refuses a type that the graph cannot compute in."""
    with suppress(TypeError):
        if jnp.issubdtype(dtype, jnp.floating):
            if jnp.finfo(dtype).bits < 32 and graph.is_quantized:
                name = jnp.dtype(dtype)
                raise Error(f"is quantised: to compute in {name}, use net.dequantized()")
            return
    raise Error(f"computes in a float type, such as jnp.bfloat16, not in {dtype}")


def in_float32(outputs: Sequence[Array], dtype: DTypeLike | None) -> list[Array]:
    """The results of computing in the given type, as callers get them."""
    return [y.astype(jnp.float32) if dtype is not None and y.dtype == dtype else y for y in outputs]


def infer_shapes(graph: Graph, feeds: Mapping[str, Any], names: Sequence[str]) -> dict[str, Shape]:
    """The shape of each blob on the way to the named ones. Nothing is computed."""
    weights = {
        node.name: {w.name: jax.ShapeDtypeStruct(w.shape, jnp.float32) for w in node.op.weights()}
        for node in graph.nodes
    }
    nodes, missing = graph.between(feeds, names)
    graph.require(missing, names)
    computed = (name for node in nodes for name in node.outputs if name not in graph.inputs)
    blobs = [*feeds, *missing, *computed]
    values = jax.eval_shape(lambda w, x: _call(graph, w, x, blobs, None), weights, dict(feeds))
    return {name: value.shape for name, value in zip(blobs, values)}


def declared_feeds(graph: Graph) -> dict[str, jax.ShapeDtypeStruct]:
    """Stand-ins for the inputs, of a graph that declares all their shapes."""
    pairs = zip(graph.inputs, graph.input_shapes)
    return {name: jax.ShapeDtypeStruct(shape, graph.tensor(name).held_as) for name, shape in pairs}


def _call(
    graph: Graph, weights: NetWeights, feeds: Feeds, names: Sequence[str], dtype: DTypeLike | None
) -> list[Value]:
    def run(graph: Graph, feeds: Feeds) -> list[Value]:
        if early := staging.early_blobs(graph, feeds, names):
            feeds = {
                **feeds,
                **_compiled(graph, weights, staging.marked(graph, feeds), early, dtype),
            }
        values = _run(graph, weights, feeds, names, dtype)
        return [values[name] for name in names]

    with standard_promotion():
        return graph.dialect.call(graph, run, staging.unmarked(feeds), names, dtype)


@partial(jax.jit, static_argnums=(0, 3, 4))
def _compiled(
    graph: Graph, weights: NetWeights, feeds: Feeds, names: Sequence[str], dtype: DTypeLike | None
) -> dict[str, Array]:
    values = _run(graph, weights, staging.unmarked(feeds), names, dtype)
    return {name: values[name].to(Layout.FILE) for name in names}


def run_subgraph(
    graph: Graph, weights: NetWeights, feeds: Feeds, names: Sequence[str]
) -> list[Any]:
    """Without the conventions of a call. What is known while JAX traces stays a NumPy array."""
    values = _run(graph, weights, feeds, names, None)
    return [values[name].to(Layout.FILE) for name in names]


def apply(op: Op, weights: Weights, inputs: Sequence[Array | Batch]) -> list[Array | Batch]:
    """One operation on its own, from and to the file's layout."""
    outputs = apply_to_values(op, weights, [Value.of(x) for x in inputs], jnp.float32)
    return [Batch(y.to(Layout.FILE)) if y.batched else y.to(Layout.FILE) for y in outputs]


def _run(
    graph: Graph, weights: NetWeights, feeds: Feeds, names: Sequence[str], dtype: DTypeLike | None
) -> dict[str, Value]:
    nodes, missing = graph.between(feeds, names)
    graph.require(missing, names)
    _refuse_unsupported(nodes)
    reals = (x for x in jax.tree.leaves((feeds, weights)) if x.dtype.kind == "f")
    dtype = dtype or jnp.result_type(jnp.float32, *reals)
    blobs = {name: Value.of(jnp.zeros(0, dtype)) for name in missing}
    blobs |= {name: Value.of(value) for name, value in feeds.items()}
    shared = _shared(graph, nodes)
    for node in nodes:
        if not blobs.keys().isdisjoint(node.outputs) and not node.inputs:
            continue  # It only declares inputs.
        inputs = [blobs[name] for name in node.inputs]
        own = {
            key: w if key.endswith("_integers") else w.astype(dtype)  # Those are prepared.
            for key, w in weights.get(node.name, {}).items()
        }
        try:
            with jax.named_scope(node.name):
                outputs = apply_to_values(node.op, own, inputs, dtype)
        except Error as error:  # Any other exception is a bug, and not the model's fault.
            got = " and ".join(str(blob.shape) for blob in inputs)
            raise LayerError(f"{node} {error}; it got {got or 'no input'}") from error
        for name, blob in zip(node.outputs, outputs):
            data = cpu.computed_once(blob.data) if name in shared else blob.data
            blobs.setdefault(name, replace(blob, data=data))  # A feed takes precedence.
    return blobs


def _shared(graph: Graph, nodes: Sequence[Node]) -> set[str]:
    """The blobs that several loops read, or a layer that splits them.

    XLA fuses an elementwise layer into the loop that reads it, so `x * sigmoid(x)` is one loop.
    """
    loops: dict[str, set[str]] = defaultdict(set)
    split: set[str] = set()
    for node in reversed(nodes):
        own = {loop for name in node.outputs for loop in loops[name]}
        if len(own) != 1 or not isinstance(graph.form(node), forms.Activation | forms.Elementwise):
            own = {node.name}
            if len(node.outputs) > 1:
                split.update(node.inputs[:1])
        for name in node.inputs:
            loops[name] |= own
    return split | {name for name, readers in loops.items() if len(readers) > 1}


def apply_to_values(
    op: Op, weights: Weights, inputs: Sequence[Value], dtype: DTypeLike
) -> list[Value]:
    if any(blob.batched for blob in inputs) and not op.takes_batches:
        outputs = jax.vmap(
            lambda *samples: apply_to_values(op, weights, samples, dtype),
            in_axes=tuple(0 if blob.batched else None for blob in inputs),
        )(*(replace(blob, batched=False) for blob in inputs))
        return [replace(blob, batched=True) for blob in outputs]

    shapes = op.conform(*(blob.shape for blob in inputs))
    inputs = [blob.reshaped(shape) for blob, shape in zip(inputs, shapes, strict=True)]
    # Where either layout will do, the largest input keeps its own and the others follow.
    largest = max(inputs, key=lambda blob: blob.data.size, default=None)
    layout = op.needs or (largest.layout if largest else Layout.FILE)
    arrays = [blob.to(layout) for blob in inputs]
    if op.casts_inputs:
        arrays = [x.astype(dtype) for x in arrays]
    result = op.with_layout(layout)(
        weights, *(Batch(x) if blob.batched else x for x, blob in zip(arrays, inputs))
    )
    results = result if isinstance(result, tuple | list) else [result]
    if len(results) < op.num_outputs:
        raise Error(f"gives {len(results)} outputs where the file has {op.num_outputs}")
    return [Value.of(value, layout) for value in results]


def _refuse_unsupported(nodes: Sequence[Node]) -> None:
    """Raises one error that lists every type that cannot run."""
    blocked = [node for node in nodes if node.op.unsupported]
    if not blocked:
        return
    kinds: dict[str | None, dict[str, None]] = {}
    for node in blocked:
        kinds.setdefault(node.op.unsupported, {})[node.op.kind] = None
    reasons = "; ".join(f"{quoted(names, len(names))}: {why}" for why, names in kinds.items())
    before = list(blocked[0].inputs)
    example = f": for instance, net.cut({before}) ends before {blocked[0]}" if before else ""
    raise Error(
        f"cannot run {reasons}. net.cut(outputs, inputs) gives the parts around such a layer"
        f"{example}"
    )
