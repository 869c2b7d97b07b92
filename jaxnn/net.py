"""The Flax module."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.extend.core import get_opaque_trace_state
from jax.typing import DTypeLike

from jaxnn.core import (
    BLOB_SCALE,
    Feeds,
    Graph,
    NetWeights,
    Shape,
    calling,
    embedding,
    signatures,
    staging,
    ties,
)
from jaxnn.core import state as stateful
from jaxnn.core.compiled import Compiled
from jaxnn.core.execution import check_dtype
from jaxnn.core.programs import programs_of
from jaxnn.errors import Error, located, quoted, require, warn
from jaxnn.inspection.summary import overview_html, summarize
from jaxnn.inspection.summary.report import Summary
from jaxnn.layers import cpu
from jaxnn.passes import head
from jaxnn.passes.cut import cut
from jaxnn.passes.implied import with_implied
from jaxnn.passes.logits import without_softmax
from jaxnn.passes.prepare import Preparer
from jaxnn.variables import batch_norm, kinds, lora, scales
from jaxnn.variables.inheritance import inherited
from jaxnn.variables.kinds import Listing, Selection
from jaxnn.variables.running import Run, weights_of

_OF_THE_INPUT = "mean", "norm", "order", "input_size", "sample_rate", "front_end"

with jax.ensure_compile_time_eval():
    _UNTRACED = get_opaque_trace_state()


class Net(nnx.Module):
    """A model, as `jaxnn.load` gives it.

    It takes and returns one sample in the file's own shapes. It keeps no state between calls:
    `step` takes and returns that. After `net.train()`, its BatchNorm layers use and update the
    statistics of the batch, which is the axis of the nearest `jax.vmap`.

    Attributes:
        weights: `{layer: {name: variable}}`, with `nnx.Param` for what is trainable.
        use_running_average: False in training mode, as for `nnx.BatchNorm`.
        momentum: The share of a stored statistic that each call in training mode keeps.

    >>> net.inputs, net.input_shapes, net.outputs
    (('image',), ((1, 12, 12),), ('prob',))
    """

    if TYPE_CHECKING:  # Only `fit` sets it, for the scales of a TFLite net.
        blob_scales: Any

    def __init__(self, graph: Graph, weights: NetWeights) -> None:
        self._graph, self._programs = nnx.static(graph), nnx.static(programs_of(graph))
        self._dtype: Any = nnx.static(None)
        self.use_running_average, self.momentum = True, 0.9
        self.weights = nnx.data(kinds.create(graph, weights))

    def set_view(self, use_running_average: bool | None = None) -> None:
        """What `nnx.view` calls, to give the net in another mode.

        >>> nnx.view(net, use_running_average=False).use_running_average
        False
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average

    @property
    def graph(self) -> Graph:
        """The layers and blobs, to read.

        >>> net.graph.nodes[-1].op.kind
        'Softmax'
        """
        gains = _gains(self)
        return self._graph if scales.is_traced(gains) else scales.settled(self._graph, gains)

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

        >>> tflite = jaxnn.from_jax(jnp.tanh, np.zeros(3, np.float32), format="tflite")
        >>> jaxnn.save(tflite, "tanh.tflite")
        >>> jaxnn.load("tanh.tflite").signature("serving_default").input_shapes
        ((3,),)
        """
        with located(self._graph.source):
            require(
                isinstance(name, str), f"a signature goes by its name: {quoted(self.signatures)}"
            )
            graph = signatures.select(unpack(self)[0], name)
        view = Net(Graph(graph.source, graph.dialect), {})
        view._graph, view._programs = nnx.static(graph), nnx.static(programs_of(graph))
        view.weights = nnx.data(self.weights)
        return self._with_my_settings(view)

    def __call__(self, *inputs: Any) -> Any:
        """Runs the net on an array for each input, or on one dict of them.

        Returns:
            An array, or a tuple of several; for a dict, a dict.

        >>> net(x).shape, jax.vmap(net)(xs).shape
        ((10,), (8, 10))
        """
        with located(self._graph.source):
            feeds = calling.bind(self._graph, inputs)
        return calling.results(self.outputs, self._compute(feeds, self.outputs), inputs)

    def initial_state(self, *inputs: Any, capacity: int | None = None) -> dict[str, Array]:
        """What the model holds before the first step: its variables, recurrent states and caches.

        Args:
            inputs: Examples as for `step`. Only a graph that hides its caches' sizes needs them.
            capacity: The most tokens that the attention caches can hold. Each cache is
                `(heads, capacity, size)`, and `state["length"]` counts the slots in use.

        >>> jax.tree.map(jnp.shape, decoder.initial_state(capacity=16))
        {'keys': (2, 16, 4), 'length': (), 'values': (2, 16, 4)}
        """
        with located((graph := self._graph).source):
            if graph.caches:
                examples = calling.bind(graph, inputs) if inputs else None
                return graph.dialect.caches.initial(graph, capacity, examples)
            require(capacity is None, "has no attention cache, and so no capacity")
            return stateful.initial(self.graph, weights_of(graph, self.weights))

    def step(self, state: Mapping[str, Any], *inputs: Any) -> tuple[dict[str, Array], Any]:
        """Runs the net from a state, and gives the next state and the outputs, as `lax.scan` wants.

        Past the capacity of its caches it raises, or within `jit` gives NaN.

        Args:
            state: From `initial_state` or an earlier step. A quantised variable holds real values.
            inputs: As for a call but without caches, or one tuple of them. The attention mask of
                n new tokens is `(n, n)` among those, or `(n, capacity)`. Unused slots are masked.

        >>> tokens, masks = jnp.ones((5, 1, 8)), jnp.zeros((5, 1, 1))
        >>> state = decoder.initial_state(capacity=16)
        >>> state, ys = jax.lax.scan(decoder.step, state, (tokens, masks))
        >>> int(state["length"]), ys.shape
        (5, (5, 1, 8))
        """
        if len(inputs) == 1 and isinstance(inputs[0], tuple) and len(self.inputs) > 1:
            inputs = inputs[0]
        with located((graph := self._graph).source):
            feeds = calling.bind(graph, inputs)
            require(graph.caches.isdisjoint(feeds), "takes its caches from the state alone")
            caches = graph.dialect.caches
            state = (caches if graph.caches else stateful).checked(graph, state)
            with calling.explained(graph, feeds, graph.outputs):
                after, outputs = self._run(Run(graph, self._dtype), None, state, feeds)
            if graph.caches:
                caches.check_room(after)
        names = caches.results(graph) if graph.caches else self.outputs
        return after, calling.results(names, outputs, inputs)

    def extract(self, feeds: Mapping[str, Any], names: str | Iterable[str]) -> dict[str, Array]:
        """Any blobs from any blobs, computing only what is needed. All are in the file's shapes.

        >>> net.extract({"image": x}, "logits")["logits"].shape
        (10,)
        """
        wanted = calling.names_of(names)
        with located(self._graph.source):
            checked = calling.as_feeds(self._graph, feeds)
        return dict(zip(wanted, self._compute(checked, wanted)))

    def _compute(self, feeds: Feeds, names: tuple[str, ...]) -> list[Array]:
        names = (graph := self._graph).wanted(names)
        with located(graph.source), calling.explained(graph, feeds, names):
            if (target := embedding.target.value) == graph.dialect:
                return embedding.embed(*unpack(self), feeds, names)
            if target and graph.is_quantized:
                raise Error(
                    "is quantised, so to export it to another format, use net.dequantized()"
                )
            run = Run(graph) if target else Run(graph, self._dtype, is_measuring(self))
            outputs, statistics = self._run(run, names, feeds)
            if statistics:
                batch_norm.update(self.weights, statistics, self.momentum)
        return outputs

    def _run(self, run: Run, names: tuple[str, ...] | None, *inputs: Any) -> Any:
        """The named blobs or, for None, a step. Only the outermost `jit` can have options."""
        variables, gains = self.weights, _gains(self)
        if gains is not None and scales.is_traced(gains):
            variables = scales.with_traced(variables, gains)
        elif gains is not None:
            run = replace(run, graph=scales.settled(run.graph, gains))
        tuned = get_opaque_trace_state() == _UNTRACED and cpu.in_use()

        def jitted() -> Any:
            function = partial(run.step) if names is None else partial(run.forward, names)
            half = run.dtype is not None and jnp.finfo(run.dtype).bits < 32
            options = cpu.compiler_options(narrow=half) if tuned else None
            return staging.jit(run.graph, function, compiler_options=options)

        shapes = tuple(map(jnp.shape, jax.tree.leaves(inputs)))
        key = names, run.dtype, run.training, tuned, shapes, gains is not None and run.graph
        return self._programs.get(key, jitted)(variables, *inputs)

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

        >>> net.compile(batched=True, outputs="logits")(xs).shape
        (8, 10)
        """
        dtype = self._dtype if dtype is None else dtype
        names = self.outputs if outputs is None else calling.names_of(outputs)
        graph, weights = unpack(self)
        with located(graph.source):
            if dtype is not None:
                check_dtype(graph, dtype)
            prepare = partial(Preparer, cut(graph, graph.wanted(names)), weights)
            return Compiled(graph, prepare, batched=batched, dtype=dtype, outputs=names)

    def cut(self, outputs: str | Iterable[str], inputs: str | Iterable[str] | None = None) -> "Net":
        """A new net between the named blobs, with its own variables under the same keys.

        >>> net.cut("pool").outputs
        ('pool',)
        """
        graph = self._graph
        given = None if inputs is None else calling.names_of(inputs)
        with located(graph.source):
            part = cut(graph, graph.wanted(calling.names_of(outputs)), given)
        # A part claims neither the other entry points, nor what was said of the ends that it lacks.
        stale: tuple[str, ...] = ("task",) * (part.outputs != graph.outputs)
        stale += _OF_THE_INPUT * set(part.inputs).isdisjoint(graph.inputs)
        kept = tuple(item for item in part.metadata if item[0] not in stale)
        return derive(self, replace(part, siblings=(), metadata=kept))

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

        >>> net.replace_head(3)(x).shape
        (3,)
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
            return derive(self, *new, plain=sizes)

    def dequantized(self) -> "Net":
        """A new net in floats, which takes the same real values.

        >>> jaxnn.quantize(net, xs, method="minmax").dequantized().weights["logits"].keys()
        dict_keys(['weight', 'bias'])
        """
        with located(self._graph.source):
            floats = self._graph.dialect.quantizer.dequantize(*unpack(self))
        return derive(self, *floats)

    def without_softmax(self) -> "Net":
        """A new net that ends at the logits. One that does so already is just copied.

        >>> net.without_softmax().outputs
        ('logits',)
        """
        return derive(self, without_softmax(self._graph))

    def with_dtype(self, dtype: DTypeLike) -> "Net":
        """A new net that computes in that type, with float32 variables, gradients and results.

        >>> net.with_dtype(jnp.bfloat16)(x).dtype
        dtype('float32')
        """
        set_dtype(net := derive(self, self._graph), dtype)
        return net

    def with_lora(
        self, *patterns: str, rank: int = 8, alpha: float | None = None, seed: int = 0
    ) -> "Net":
        """A new net with the same results, and with low-rank adapters, which are `nnx.LoRAParam`.

        A kernel `(*window, in, out)` gains `alpha / rank * a @ b`, with `a` of shape
        `(window * in, rank)` and `b` of shape `(rank, out)`. Saving merges them into the kernel.

        Args:
            patterns: The dense and convolution layers to adapt, as for `select`. By default, all.
            alpha: By default, the rank.

        >>> adapted = net.with_lora("logits", rank=2)
        >>> sorted(nnx.state(adapted, nnx.LoRAParam)["weights"]["logits"])
        ['weight_lora_a', 'weight_lora_b']
        """
        net, layers = derive(self, self._graph), self._layers(patterns)
        with located(self._graph.source):
            lora.attach(
                net._graph, net.weights, layers, rank, rank if alpha is None else alpha, seed
            )
        return net

    def with_batch_norm(self, samples: Iterable[Any], *patterns: str) -> "Net":
        """A new net with the same results, and with the BatchNorm that was folded away put back.

        It takes effect after `net.train()`. Saving folds it into the convolutions again.

        Args:
            samples: Inputs like those in use, which give the statistics to start from.
            patterns: The convolutions to follow, as for `select`. By default, all that have a bias
                and give a feature map, bar the heads.

        >>> normed = net.with_batch_norm(xs)
        >>> bool(jnp.allclose(normed(x), net(x), atol=1e-5))
        True
        """
        net, layers = derive(self, self._graph), self._layers(patterns)
        with located((graph := net._graph).source):
            feeds = calling.each(graph, samples)
            batch_norm.put_back(*unpack(net), net.weights, feeds, layers)
        return net

    def merged(self) -> "Net":
        """A new net with the file's own variables alone: adapters and BatchNorm are folded in.

        >>> net.with_lora("logits").merged().weights["logits"].keys()
        dict_keys(['weight', 'bias'])
        """
        return derive(self, self._graph, plain=self.weights)

    def variables(self) -> Listing:
        """Every variable, with whether it trains and why not. It prints as a table.

        >>> first = net.variables()[0]
        >>> first.layer, first.name, first.trains, first.reason
        ('conv1', 'weight', True, '')
        """
        return Listing.of(self._graph, self.weights)

    def with_trainable(self, *patterns: str, name: str | None = None) -> "Net":
        """A new net in which the variables of some layers are `nnx.Param`, and so train.

        Args:
            patterns: Layers, as for `select`.
            name: The one variable of each to change. By default, the stored data and fixed kernels.

        >>> int8 = jaxnn.quantize(net, xs, method="minmax")
        >>> type(int8.with_trainable("logits", name="input_scale").weights["logits"]["input_scale"])
        <class 'flax.nnx.variablelib.Param'>
        """
        net, layers = derive(self, self._graph), self.select(*patterns).layers
        with located(self._graph.source):
            kinds.make_trainable(net.weights, layers, name)
        return net

    def _layers(self, patterns: Sequence[str]) -> frozenset[str] | None:
        return self.select(*patterns).layers if patterns else None

    def _with_my_settings(self, net: "Net") -> "Net":
        net._dtype, net.momentum = nnx.static(self._dtype), self.momentum
        net.use_running_average = self.use_running_average
        return net

    def select(self, *patterns: str, before: str | Iterable[str] = ()) -> Selection:
        """A Flax filter for the variables of some layers, to freeze or to train them.

        Args:
            patterns: Layer names, or patterns such as `"fire[2-5]/*"`.
            before: Adds every layer that these blobs are computed with.

        >>> list(nnx.state(net, net.select("log*"))["weights"])
        ['logits']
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

        >>> net.summary().outputs
        {'prob': (10,)}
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
    """The graph and the current weights, with any adapters and BatchNorm folded into those."""
    return scales.settled(net._graph, _gains(net)), weights_of(net._graph, net.weights)


def _gains(net: Net) -> Any:
    """Only training adds this variable, so that states saved without it keep fitting."""
    return getattr(net, "blob_scales", None)


def with_scales(model: nnx.Module, trained: nnx.filterlib.Filter) -> nnx.filterlib.Filter:
    """Gives each net a variable for the scales that a filter selects, and adds it to the filter."""
    selects, paths = nnx.filterlib.to_predicate(trained), set()

    def is_selected(path: tuple[Any, ...], layer: str) -> bool:
        return selects((*path, "weights", layer, BLOB_SCALE), kinds.ActivationScale(np.float32(1)))

    for path, net in [each for each in nnx.iter_graph(model) if isinstance(each[1], Net)]:
        gains = scales.learnable(net._graph, _gains(net), partial(is_selected, path))
        if gains is not None:
            net.blob_scales = gains
            paths.add((*path, "blob_scales"))
    return lambda path, x: path in paths if path[-1:] == ("blob_scales",) else selects(path, x)


def derive(
    net: Net,
    graph: Graph,
    weights: NetWeights | None = None,
    *,
    plain: Container[str] = (),
    samples: Iterable[Feeds] | None = None,
) -> Net:
    """The one way to make a net of another. The two share no variable and no buffer.

    It keeps the type, the mode, the adapters, the BatchNorm that was put back and which variables
    train, or warns of what it cannot keep. Preprocessing that only the old graph implied is stated.

    Args:
        graph: A pass's result, which has the description of the graph that the pass got.
        weights: Merged, as `unpack` gives them. By default, the net's own. What an adapter has
            learnt becomes part of a kernel that differs here, so to take the variables of a part
            that was trained, use `nnx.update`.
        plain: The layers that are to have no adapter and no BatchNorm.
        samples: Inputs from which BatchNorm is put back after a kernel that has changed.
    """
    old, before, gains = net.graph, weights_of(net._graph, net.weights), _gains(net)
    graph = graph if scales.is_traced(gains) else scales.settled(graph, gains)
    weights = before if weights is None else weights
    if graph.inputs == old.inputs:
        graph = with_implied(graph, old)
    used = {node.name: weights[node.name] for node in graph.every_node if node.name in weights}
    new = net._with_my_settings(Net(ties.still_tied(graph, used), used))
    if scales.is_traced(gains):
        new.blob_scales = gains
    variables, folded = {}, []
    for layer, own in new.weights.items():
        had = net.weights.get(layer, {})
        if layer in plain:
            had = {name: x for name, x in had.items() if name in own}
        variables[layer] = inherited(
            own, had, before.get(layer, {}), in_floats=not graph.is_quantized
        )
        if batch_norm.is_put_back(had) and not batch_norm.is_put_back(variables[layer]):
            folded.append(layer)
    new.weights = nnx.data(kinds.copied(variables))
    if folded and samples is not None:
        batch_norm.put_back(*unpack(new), new.weights, samples, folded)
    elif folded:
        why = "int8 cannot normalise" if graph.is_quantized else "those have new kernels"
        warn(f"{graph.source}: has the BatchNorm of {quoted(folded, 3)} folded in, as {why}")
    if graph.is_quantized and net._dtype is not None and jnp.finfo(net._dtype).bits < 32:
        warn(f"{graph.source}: computes in integers now, and no longer in {net._dtype}")
        new._dtype = nnx.static(None)
    return new


def compile_for_any_weights(net: Net) -> Compiled:
    """For measuring many nets of one graph, which then find their program in JAX's cache."""
    run: Any = net.compile()
    run.most_constant = 0
    return run


def dtype_of(net: Net) -> Any:
    return net._dtype


def set_dtype(net: Net, dtype: DTypeLike) -> None:
    with located(net._graph.source):
        check_dtype(net._graph, dtype)
    net._dtype = nnx.static(jnp.dtype(dtype))


def live_layers(net: Net) -> set[str]:
    """The layers that training needs as they are, though a file could do without them."""
    normalizing = set() if net.use_running_average else batch_norm.in_file(net._graph)
    return normalizing | kinds.made_trainable(net._graph, net.weights)


def is_measuring(net: Net) -> bool:
    """Whether it is in training mode, and has layers that then take statistics of the batch."""
    return not net.use_running_average and batch_norm.has_layers(net._graph, net.weights)
