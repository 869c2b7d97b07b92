"""Attention caches of a fixed capacity, so that every step of a decoder has the same shapes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn import layers
from jaxnn.core import Builder, Feeds, Graph, NetWeights, Node, Op, Shape, Weights, rewrite
from jaxnn.core.execution import apply, execute, infer_shapes
from jaxnn.core.state import State
from jaxnn.errors import Error, quoted, require
from jaxnn.layers.promotion import standard_promotion
from jaxnn.ops.ncnn.activation import Pointwise
from jaxnn.ops.ncnn.attention import Attention, MultiHeadAttention, RotaryEmbed, paired
from jaxnn.passes.dataflow import features

LENGTH = "length"
"""The entry of the state that counts the slots in use."""


@dataclass(frozen=True, kw_only=True)
class _Slotted(Op):
    """An attention layer that writes into its caches. It also gives the slots that it wrote."""

    casts_inputs = False

    op: Attention

    @property
    def kind(self) -> str:
        return self.op.kind

    def conform(self, *shapes: Shape) -> Sequence[Shape]:
        return [*self.op.conform(*shapes[:-1]), shapes[-1]]

    def __call__(self, weights: Weights, *inputs: Array) -> tuple[Array, ...]:
        (sequences, mask, caches), used = self.op.unpack(inputs[:-1]), inputs[-1][0]
        query, *current = self.op.heads(weights, sequences)
        count, capacity = current[0].shape[1], caches[0].shape[1]
        require(count <= capacity, f"gets {count} tokens, but the capacity is {capacity}")
        key, value = (
            lax.dynamic_update_slice_in_dim(cache, x.astype(cache.dtype), used, 1)
            for cache, x in paired(caches, current)
        )
        mask = jnp.where(
            jnp.arange(capacity) < used + count, _slots(mask, used, count, capacity), -jnp.inf
        )
        arrays = (x.astype(query.dtype) for x in (query, key, value, mask))
        return (
            self.op.attend(weights, *arrays),
            key,
            value,
            used + jnp.arange(count, dtype=used.dtype),
        )


def _slots(mask: Array | None, used: Array, count: int, capacity: int) -> Array:
    """A mask with a column for each slot, from one with a column for each new token."""
    if mask is None:
        return jnp.zeros(capacity)
    if (width := mask.shape[-1]) == capacity:
        return mask
    require(count <= width < capacity, f"needs a mask of {count} or {capacity} columns")
    whole = layers.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, capacity - width)])
    if width == count:
        return jnp.roll(whole, used, -1)
    return jnp.where(used + count <= width, whole, jnp.nan)  # It is ncnn's own, which grows.


def _cached(graph: Graph) -> list[Node]:
    """The layers with caches. Each step asks, so this does not walk all the nodes."""
    readers = {n.name: n for name in sorted(graph.caches) for n in graph.consumers[name]}
    return [n for n in readers.values() if graph.caches & {*n.op.optional_inputs(n.inputs)}]


def _attention_layers(graph: Graph) -> list[Node]:
    """Cross-attention keeps nothing: it projects its memory on each step."""

    def grows(node: Node) -> bool:
        op: Any = node.op
        return not isinstance(op, MultiHeadAttention) or len(node.inputs) - op.extras == 1

    return list(filter(grows, _cached(graph)))


def results(graph: Graph) -> tuple[str, ...]:
    """The outputs that are no caches."""
    caches = {name for node in _cached(graph) for name in node.outputs[1:]}
    return tuple(name for name in graph.outputs if name not in caches)


def initial(graph: Graph, capacity: Any, examples: Feeds | None) -> State:
    if not isinstance(capacity, int | np.integer) or capacity < 1:
        raise Error(
            f"has the attention caches {quoted(sorted(graph.caches), 2)}, so it needs the most "
            f"tokens that they can hold, as in initial_state(capacity=256), not {capacity}"
        )
    shapes = infer_shapes(graph, examples, results(graph)) if examples else _one_token(graph)
    state = {LENGTH: jax.device_put(np.int32(0))}
    for node in _attention_layers(graph):
        for name, blob in zip(node.inputs[-2:], node.inputs[1:3]):
            if isinstance(op := node.op, MultiHeadAttention):
                heads, size = op.num_heads, op.embed_dim // op.num_heads
            elif blob in shapes:
                heads, _, size = (1, 1, *shapes[blob])[-3:]
            else:
                raise Error(
                    f"does not say how large the cache of {node} is: give example inputs, as in "
                    "initial_state(x, mask, capacity=256)"
                )
            is_free = name in graph.caches and name != LENGTH and len(graph.consumers[name]) == 1
            require(is_free, f"uses the cache {name!r} for more than {node}")
            state[name] = jax.device_put(np.zeros((heads, capacity, size), np.float32))
    return state


def _one_token(graph: Graph) -> dict[str, Shape]:
    """The shapes of keys and values, as far as they follow from the dense layers before them."""
    pending, nodes = {name for n in _attention_layers(graph) for name in n.inputs[1:3]}, []
    for node in reversed(graph.nodes):
        if not pending.isdisjoint(node.outputs):
            nodes.append(node)
            pending.update(() if features(graph, node) else node.inputs)
    shapes = {name: shape for name, shape in zip(graph.inputs, graph.input_shapes) if shape}
    for node in reversed(nodes):
        known = [shapes[name] for name in node.inputs if name in shapes]
        if count := features(graph, node):
            shapes[node.outputs[0]] = 1, count
        elif known and len(known) == len(node.inputs):
            with suppress(Error):
                shapes |= zip(node.outputs, _shapes_after(node.op, known))
        elif known and isinstance(node.op, RotaryEmbed | Pointwise):
            shapes[node.outputs[0]] = known[0]
    return shapes


def _shapes_after(op: Op, inputs: Sequence[Shape]) -> list[Shape]:
    like = partial(jax.ShapeDtypeStruct, dtype=np.float32)
    weights = {spec.name: like(spec.shape) for spec in op.weights()}
    return [y.shape for y in jax.eval_shape(partial(apply, op), weights, list(map(like, inputs)))]


def checked(graph: Graph, state: Any) -> State:
    wanted = {LENGTH, *(name for node in _attention_layers(graph) for name in node.inputs[-2:])}
    if not isinstance(state, Mapping) or state.keys() != wanted:
        raise Error("the state must be a dict as from initial_state(capacity=...)")
    return dict(state)


@standard_promotion()
def step(
    graph: Graph, weights: NetWeights, state: State, feeds: Feeds, dtype: Any = None
) -> tuple[State, list[Array]]:
    """The next state, and the outputs, which are NaN once the tokens exceed the capacity."""
    growing, names = {node.name for node in _attention_layers(graph)}, results(graph)
    length, after, slots = Builder(graph).names.fresh(LENGTH), dict[str, str](), list[str]()

    def slotted(builder: Builder, node: Node) -> Node:
        if node.name not in growing:
            return node
        *outputs, written = (*node.outputs, *(builder.names.fresh("slot") for _ in range(3)))[:4]
        after.update(zip(node.inputs[-2:], outputs[1:]))
        slots.append(written)
        op: Any = node.op
        return Node(node.name, _Slotted(op=op), (*node.inputs, length), (*outputs, written))

    extended = replace(graph, inputs=(*graph.inputs, length))
    given = {**feeds, **state, length: jnp.reshape(state[LENGTH], 1)}
    given = {name: x for name, x in given.items() if name in extended.inputs}
    model = rewrite(extended, weights, slotted)
    wanted = [*names, *after.values(), *slots]
    blobs = dict(zip(wanted, execute(*model, given, wanted, dtype)))
    counts = {len(blobs[name]) for name in slots}
    require(len(counts) < 2, "has attention layers whose caches grow at different rates")
    following = {name: blobs[blob] for name, blob in after.items()}
    following[LENGTH] = state[LENGTH] + max(counts, default=0)
    fits = following[LENGTH] <= _capacity(state)
    return following, [jnp.where(fits, blobs[name], jnp.nan) for name in names]


def _capacity(state: State) -> int:
    return min((x.shape[1] for name, x in state.items() if name != LENGTH), default=1)


def check_room(state: State) -> None:
    """Within `jit` the length is not known, and the outputs are NaN instead."""
    if not isinstance(length := state[LENGTH], jax.core.Tracer):
        require(
            int(length) <= (capacity := _capacity(state)),
            f"would have {int(length)} tokens in caches whose capacity is {capacity}",
        )
