"""The Flax module."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.extend.core import get_opaque_trace_state
from jax.typing import DTypeLike

from jaxnn.core import Feeds, Graph, NetWeights, Role, Shape, calling, embedding, signatures, ties
from jaxnn.core import state as stateful
from jaxnn.core.compiled import Compiled
from jaxnn.core.execution import execute
from jaxnn.errors import Error, located, quoted, require
from jaxnn.inspection.summary import overview_html, summarize
from jaxnn.inspection.summary.report import Summary
from jaxnn.layers import cpu
from jaxnn.passes import head
from jaxnn.passes.cut import cut
from jaxnn.passes.logits import without_softmax
from jaxnn.passes.prepare import Preparer

with jax.ensure_compile_time_eval():
    _UNTRACED = get_opaque_trace_state()


class Constant(nnx.Variable):
    """Stored data that is not trained, such as anchors and grids."""


class WeightScale(nnx.Variable):
    """What a kernel is multiplied by to give its integers."""


class ActivationScale(nnx.Variable):
    """What an int8 layer multiplies a blob by, before it rounds."""


_VARIABLES = {
    Role.TRAINABLE: nnx.Param,
    Role.STATISTIC: nnx.BatchStat,
    Role.CONSTANT: Constant,
    Role.WEIGHT_SCALE: WeightScale,
    Role.ACTIVATION_SCALE: ActivationScale,
}


@dataclass(frozen=True)
class Selection:
    """The Flax filter that `Net.select` gives. It also finds a net within another module."""

    layers: frozenset[str]

    def __call__(self, path: tuple[Any, ...], _: Any) -> bool:
        return len(path) >= 3 and path[-3] == "weights" and str(path[-2]) in self.layers


class Net(nnx.Module):
    """A model, as `jaxnn.load` gives it.

    It takes and returns one sample in the file's own shapes. It keeps no state between calls:
    `step` takes and returns that.

    Attributes:
        weights: `{layer: {name: variable}}`, with `nnx.Param` for what is trainable.
    """

    def __init__(self, graph: Graph, weights: NetWeights) -> None:
        self._graph = nnx.static(graph)
        variables: dict[str, dict[str, nnx.Variable]] = {}
        owners = ties.owners(graph)
        for node in graph.every_node:
            for spec in node.op.weights():
                layer, x = node.name, weights[node.name][spec.name]
                if tie := owners.get((layer, spec.name)):
                    layer, x, spec = tie.owner[0], ties.rearranged(x, spec, tie.spec), tie.spec
                kind = Constant if node.constant else _VARIABLES[spec.role]
                variables.setdefault(layer, {})[spec.name] = kind(x)
        self.weights = nnx.data(variables)

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the input blobs."""
        return self._graph.inputs

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the output blobs."""
        return self._graph.output_names

    @property
    def input_shapes(self) -> tuple[Shape | None, ...]:
        """For each input, the shape that the file declares, or None. A free size is given as 1."""
        return self._graph.input_shapes

    @property
    def metadata(self) -> dict[str, Any]:
        """Labels and preprocessing, where the model's folder gives them."""
        return dict(self._graph.metadata)

    @property
    def signatures(self) -> tuple[str, ...]:
        """The names of a TFLite file's entry points."""
        return signatures.names(self._graph)

    def signature(self, name: str) -> "Net":
        """The net that runs one entry point, with the signature's names for inputs and outputs.

        It has the very variables of this net, so that training one changes both.
        """
        with located(self._graph.source):
            require(
                isinstance(name, str), f"a signature goes by its name: {quoted(self.signatures)}"
            )
            graph = signatures.select(self._graph, name)
        view = Net(Graph(graph.source, graph.dialect), {})
        view._graph, view.weights = nnx.static(graph), nnx.data(self.weights)
        return view

    def __call__(self, *inputs: Any) -> Any:
        """Runs the net on an array for each input, or on one dict of them.

        Returns:
            An array, or a tuple of several; for a dict, a dict.
        """
        with located(self._graph.source):
            feeds = calling.bind(self._graph, inputs)
        return calling.results(self.outputs, self._compute(feeds, self.outputs), inputs)

    def initial_state(self) -> dict[str, Array]:
        """What the model's variables and recurrent layers hold before the first step, by name."""
        with located(self._graph.source):
            return stateful.initial(*unpack(self))

    def step(self, state: Mapping[str, Any], *inputs: Any) -> tuple[dict[str, Array], Any]:
        """Runs the net from a state, and gives the next state and the outputs, as `lax.scan` wants.

        Args:
            state: From `initial_state` or an earlier step. A quantised variable holds real values.
            inputs: As for a call, or one tuple of them.
        """
        if len(inputs) == 1 and isinstance(inputs[0], tuple) and len(self.inputs) > 1:
            inputs = inputs[0]
        with located(self._graph.source):
            feeds, state = calling.bind(self._graph, inputs), stateful.checked(self._graph, state)
            with calling.explained(self._graph, feeds, self._graph.outputs):
                after, outputs = _step(self, state, feeds)
        return after, calling.results(self.outputs, outputs, inputs)

    def extract(self, feeds: Mapping[str, Any], names: str | Iterable[str]) -> dict[str, Array]:
        """Any blobs from any blobs, computing only what is needed."""
        wanted = calling.names_of(names)
        with located(self._graph.source):
            checked = calling.as_feeds(self._graph, feeds)
        return dict(zip(wanted, self._compute(checked, wanted)))

    def _compute(self, feeds: Feeds, names: tuple[str, ...]) -> list[Array]:
        names = self._graph.wanted(names)
        with located(self._graph.source), calling.explained(self._graph, feeds, names):
            if embedding.target.value == self._graph.dialect:
                return embedding.embed(*unpack(self), feeds, names)
            if embedding.target.value and self._graph.is_quantized:
                raise Error(
                    "is quantised, so to export it to another format, use net.dequantized()"
                )
            outermost = get_opaque_trace_state() == _UNTRACED  # Only that `jit` has options.
            return _jitted(tuned=outermost and cpu.in_use())(self, feeds, names)

    def compile(
        self,
        *,
        batched: bool = False,
        dtype: DTypeLike | None = None,
        outputs: str | Iterable[str] | None = None,
    ) -> Callable[..., Any]:
        """A fast function of the inputs alone, over a snapshot of the weights.

        Args:
            batched: Adds a leading axis to each input and output, and spreads it over the devices.
            dtype: The type to compute in, such as `jnp.bfloat16`. Results stay float32.
            outputs: The blobs to return, instead of the net's outputs.
        """
        names = self.outputs if outputs is None else calling.names_of(outputs)
        graph, weights = unpack(self)
        with located(graph.source):
            if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
                raise Error(f"computes in a float type, such as jnp.bfloat16, not in {dtype}")
            prepare = Preparer(cut(graph, graph.wanted(names)), weights, dtype)
            return Compiled(graph, prepare, batched=batched, dtype=dtype, outputs=names)

    def cut(self, outputs: str | Iterable[str], inputs: str | Iterable[str] | None = None) -> "Net":
        """A new net between the named blobs, with its own variables under the same keys."""
        graph, weights = unpack(self)
        given = None if inputs is None else calling.names_of(inputs)
        with located(graph.source):
            part = cut(graph, graph.wanted(calling.names_of(outputs)), given)
        # A part claims neither the file's other entry points nor, with new outputs, its task.
        kept = (
            item for item in part.metadata if item[0] != "task" or part.outputs == graph.outputs
        )
        return derived(replace(part, siblings=(), metadata=tuple(kept)), weights)

    def replace_head(
        self,
        n: int | Sequence[int],
        *,
        layers: str | Iterable[str] | None = None,
        seed: int = 0,
        samples: Iterable[Any] | None = None,
    ) -> "Net":
        """A new net whose head has `n` fresh outputs. The sizes in the layers after it follow.

        Args:
            n: The number of outputs, or one number for each of `layers`.
            layers: The layers to replace, where the net has several heads.
            samples: Inputs from which a quantised net sets the new scales.
        """
        graph, weights = unpack(self)
        with located(graph.source):
            sizes = head.head_sizes(graph, n, None if layers is None else calling.names_of(layers))
            if graph.is_quantized and samples is None:
                raise Error("is quantised, so a new head needs `samples` to set its scales")
            new = head.replace_head(graph, weights, sizes, seed)
            if graph.is_quantized and samples is not None:
                feeds = calling.each(graph, samples)
                new = graph.dialect.quantizer.calibrate_head(new, weights, sizes, feeds)
            return derived(*new)

    def dequantized(self) -> "Net":
        """A new, plain float net."""
        with located(self._graph.source):
            return derived(*self._graph.dialect.quantizer.dequantize(*unpack(self)))

    def without_softmax(self) -> "Net":
        """A new net that ends at the logits. One that does so already is just copied."""
        graph, weights = unpack(self)
        return derived(without_softmax(graph), weights)

    def select(self, *patterns: str, before: str | Iterable[str] = ()) -> Selection:
        """A Flax filter for the variables of some layers, to freeze or to train them.

        Args:
            patterns: Layer names, or patterns such as `"fire[2-5]/*"`.
            before: Adds every layer that these blobs are computed with.
        """
        with located(self._graph.source):
            nodes, _ = self._graph.between((), calling.names_of(before))
            owners = ties.owners(self._graph)
            layers = {*self.weights, *(layer for layer, _ in owners)}
            names = {node.name for node in nodes} | calling.matching(patterns, layers)
        names |= {tie.owner[0] for (layer, _), tie in owners.items() if layer in names}
        return Selection(frozenset(names))

    def summary(self, *shapes: Sequence[int] | None) -> Summary:
        """Each layer's shapes, parameters, storage and FLOPs. It runs and compiles nothing.

        Args:
            shapes: One for each input, as in a call. By default, those that the file declares.
        """
        with located(self._graph.source):
            return summarize(self._graph, shapes)

    def _repr_html_(self) -> str:
        return overview_html(self._graph)

    def __repr__(self) -> str:
        count = sum(w.size for w in jax.tree.leaves(self.weights) if hasattr(w, "size"))
        return (
            f"<Net {self._graph.source!r}: {quoted(self.inputs)} -> {quoted(self.outputs)}, "
            f"{len(self._graph.nodes)} layers, {count:,} weights>"
        )

    __str__ = __repr__


def unpack(net: Net) -> tuple[Graph, NetWeights]:
    """The graph and the current weights, which must still have the shapes that it needs."""
    weights: dict[str, dict[str, Array]] = {}
    owners = ties.owners(net._graph)
    for node in net._graph.every_node:
        for spec in node.op.weights():
            tie = owners.get((node.name, spec.name))
            layer, held = (tie.owner[0], tie.spec) if tie else (node.name, spec)
            variable = net.weights[layer][held.name]
            array = variable.get_value() if isinstance(variable, nnx.Variable) else variable
            if jnp.shape(array) != held.shape:
                raise Error(
                    f"the {spec.name} of {node} must have shape {held.shape}, "
                    f"but has been set to {jnp.shape(array)}"
                )
            array = ties.rearranged(array, held, spec) if tie else array
            weights.setdefault(node.name, {})[spec.name] = array
    return net._graph, weights


def derived(graph: Graph, weights: NetWeights) -> Net:
    """A net with its own buffers, so that donating them in training leaves the original whole."""
    used = {node.name: weights[node.name] for node in graph.every_node if node.name in weights}
    return Net(ties.still_tied(graph, used), jax.device_put(used, may_alias=False))


@cache
def _jitted(*, tuned: bool) -> Callable[..., list[Array]]:
    options = cpu.compiler_options() if tuned else None
    return jax.jit(_forward, static_argnames="names", compiler_options=options)


def _forward(net: Net, feeds: Feeds, names: tuple[str, ...]) -> list[Array]:
    graph, weights = unpack(net)
    return execute(graph, graph.dialect.quantizer.tie_scales(graph, weights), feeds, names)


@jax.jit
def _step(net: Net, state: stateful.State, feeds: Feeds) -> tuple[stateful.State, list[Array]]:
    graph, weights = unpack(net)
    return stateful.step(graph, graph.dialect.quantizer.tie_scales(graph, weights), state, feeds)
