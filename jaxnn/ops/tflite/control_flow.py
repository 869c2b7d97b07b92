"""Operators that call subgraphs. The weights of those are the calling layer's own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnn.core import Graph, NetWeights, Role, Source, Tensor, Weights, WeightSpec
from jaxnn.core.execution import run_subgraph
from jaxnn.errors import quoted, require
from jaxnn.ops.tflite import loops
from jaxnn.ops.tflite.declaration import Movement, Operator
from jaxnn.ops.tflite.operands import DynamicShapeError


def subgraph_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of an operator's options that name subgraphs."""
    return {name: x for name, x in options.items() if "subgraph" in name and x is not None}


class Literal(Movement, abstract=True):
    """A stored tensor that a subgraph gives as an output. No file has this operator."""

    def compute(self, x: Any) -> Any:
        return x


class Calling(Operator, abstract=True):
    """Its operands and results end with the variables that its subgraphs touch."""

    skipped: ClassVar[int] = 0
    """How many of its first operands are not passed on."""
    expected: ClassVar[tuple[str, ...]] = ()
    """The options that must name a subgraph."""

    subgraphs: tuple[tuple[str, Graph], ...] = ()
    """Each with the option that names it."""

    @classmethod
    def options(cls) -> list[str]:
        return [name for name in super().options() if name != "subgraphs"]

    @cached_property
    def prefixes(self) -> list[str]:
        """What the names of each subgraph's weights begin with."""
        stems = [option.partition("_subgraph")[0] for option, _ in self.subgraphs]
        return [f"{stem}{n}" if stems.count(stem) > 1 else stem for n, stem in enumerate(stems)]

    @cached_property
    def depth(self) -> int:
        inner = (node.op for _, graph in self.subgraphs for node in graph.nodes)
        return 1 + max((op.depth for op in inner if isinstance(op, Calling)), default=0)

    @cached_property
    def variables(self) -> list[str]:
        return [t.variable for t in self.operands if t and t.variable]

    @cached_property
    def _blocked(self) -> str | None:
        ops: list[Any] = [node.op for _, graph in self.subgraphs for node in graph.nodes]
        if blocked := {op.kind: why for op in ops if (why := op.unsupported)}:
            return f"its subgraph has {quoted(blocked)}: {next(iter(blocked.values()))}"
        if any(t and t.source is Source.STATE for op in ops for t in op.operands):
            return "its subgraph has a variable tensor"
        return None

    @property
    def unsupported(self) -> str | None:
        return self._blocked

    def check(self) -> None:
        present = {option.partition("_subgraph")[0] for option, _ in self.subgraphs}
        require(
            present == set(self.expected) and all(self.operands), "lacks a subgraph or an input"
        )
        for prefix, (_, graph) in zip(self.prefixes, self.subgraphs):
            ends = (graph.inputs, self.operands[self.skipped :]), (graph.outputs, self.results)
            for blobs, own in ends[: 1 if prefix == "cond" else 2]:
                types = [
                    [t and t.held_as for t in side] for side in (map(graph.tensor, blobs), own)
                ]
                require(
                    types[0] == types[1],
                    f"has other inputs or outputs than its subgraph `{prefix}`",
                )
        require(len(self.operands) >= self.skipped, "lacks its condition")

    def blobs(self, inputs: Sequence[str]) -> list[str | None]:
        """For each operand, the node's input, or None for a stored one."""
        pending = iter(inputs)
        return [next(pending) if t and t.source is Source.COMPUTED else None for t in self.operands]

    @cached_property
    def _inner(self) -> list[tuple[str, int, Any, WeightSpec]]:
        """Each weight of a subgraph: its name here, the subgraph's place, its node and its spec."""
        return [
            (f"{prefix}/{node.name}/{spec.name}", place, node, spec)
            for place, (prefix, (_, graph)) in enumerate(zip(self.prefixes, self.subgraphs))
            for node in graph.nodes
            for spec in node.op.weights()
        ]

    @cached_property
    def stored_types(self) -> dict[str, Tensor]:
        inner = {name: node.op.stored_types[spec.name] for name, _, node, spec in self._inner}
        return super().stored_types | inner

    def weights(self) -> Iterator[WeightSpec]:
        for index, spec in zip(self.stored, super().weights()):
            yield replace(spec, role=Role.TRAINABLE) if self._is_kernel(index) else spec
        yield from (replace(spec, name=name) for name, _, _, spec in self._inner)

    def _is_kernel(self, index: int) -> bool:
        """Whether a subgraph uses an operand as a weight, such as a kernel or a bias."""
        if (place := index - self.skipped) < 0:
            return False
        for _, graph in self.subgraphs:
            for name in graph.inputs[place : place + 1]:
                for node in graph.consumers[name]:
                    blobs = Calling.blobs(node.op, node.inputs)  # type: ignore[arg-type]
                    if any(blobs[i : i + 1] == [name] for i in getattr(node.op, "trained", ())):
                        return True
        return False

    def split(self, weights: Weights) -> list[NetWeights]:
        """Those of each subgraph, by layer."""
        found: list[dict[str, Any]] = [{} for _ in self.subgraphs]
        for name, place, node, spec in self._inner:
            found[place].setdefault(node.name, {})[spec.name] = weights[name]
        return list(found)

    def __call__(self, weights: Weights, *inputs: Any) -> Any:
        # A few stored numbers, such as a counter's start, must be known while JAX traces.
        unknown = (
            name for i, name in self.stored.items() if self._is_kernel(i) or not self.ins[i].data
        )
        xs = self.real_arguments({name: weights[name] for name in unknown}, inputs)
        return tuple(self.run(self._functions(weights), xs))

    def _functions(self, weights: Mapping[str, Any]) -> dict[str, loops.Function]:
        parts = zip(self.prefixes, self.subgraphs, self.split(weights))
        return {prefix: partial(self._call, graph, own) for prefix, (_, graph), own in parts}

    def _call(self, graph: Graph, weights: NetWeights, xs: Sequence[Any]) -> list[Any]:
        state = dict(zip(self.variables, xs[len(graph.inputs) :]))
        feeds = dict(zip(graph.inputs, xs)) | {v.first: state[v.name] for v in graph.state}
        ys = run_subgraph(graph, weights, feeds, [*graph.outputs, *(v.last for v in graph.state)])
        state |= zip((v.name for v in graph.state), ys[len(graph.outputs) :])
        return [*ys[: len(graph.outputs)], *state.values()]

    def run(self, functions: Mapping[str, loops.Function], xs: list[Any]) -> Sequence[Any]:
        (function,) = functions.values()
        return function(xs)


class STABLEHLO_COMPOSITE(Calling):
    """It runs its decomposition. Its name and attributes are kept for the runtimes that know it."""

    expected = ("decomposition",)

    name: bytes = b""
    composite_attributes: tuple[int, ...] = ()


class CALL_ONCE(Calling):
    expected = ("init",)


class WHILE(Calling):
    expected = "body", "cond"

    def check(self) -> None:
        super().check()
        (cond,) = (graph for option, graph in self.subgraphs if option.startswith("cond"))
        types = ([t and t.held_as for t in side] for side in (self.operands, self.results))
        require(next(types) == next(types), "needs outputs of the types of its inputs")
        require(len(cond.outputs) == 1, "needs a condition with one output")

    def run(self, functions: Mapping[str, loops.Function], xs: list[Any]) -> Sequence[Any]:
        # The count follows from the few stored numbers of the file, and not from their variables.
        stored = {name: _as_stored(self.stored_types[name], spec) for name, *_, spec in self._inner}
        return loops.loop(_parts(functions), _parts(self._functions(stored)), xs)

    @property
    def unsupported(self) -> str | None:
        conditions = (graph for option, graph in self.subgraphs if option.startswith("cond"))
        if any(v.first != v.last for graph in conditions for v in graph.state):
            return "its condition assigns a variable"
        return super().unsupported


class IF(Calling):
    skipped, expected = 1, ("else", "then")

    def run(self, functions: Mapping[str, loops.Function], xs: list[Any]) -> Sequence[Any]:
        return _branch(_only(xs[0]) != 0, [functions["else"], functions["then"]], xs[1:])


class STABLEHLO_CASE(Calling):
    skipped, expected = 1, ("branch",)

    def run(self, functions: Mapping[str, loops.Function], xs: list[Any]) -> Sequence[Any]:
        index, last = _only(xs[0]), len(functions) - 1
        is_outside = (index < 0) | (index > last)
        return _branch(index + is_outside * (last - index), list(functions.values()), xs[1:])


def _only(x: Any) -> Any:
    require(x.size == 1, f"needs one element for its condition, not {x.size}")
    return x.reshape(())


def _branch(index: Any, functions: Sequence[loops.Function], xs: list[Any]) -> Sequence[Any]:
    if loops.is_known(index):
        return functions[int(index)](xs)
    branches = [partial(loops.as_arrays, function, xs) for function in functions]
    if len({tuple(y.shape for y in jax.eval_shape(branch)) for branch in branches}) > 1:
        raise DynamicShapeError("has branches of different shapes, but XLA needs static ones")
    return lax.switch(index.astype(jnp.int32), branches)


def _parts(functions: Mapping[str, loops.Function]) -> loops.Loop:
    return loops.Loop(lambda xs: _only(functions["cond"](xs)[0]).astype(bool), functions["body"])


def _as_stored(tensor: Tensor, spec: WeightSpec) -> np.ndarray:
    """The values of a small weight, and zeros for any other."""
    if not tensor.data:
        return np.broadcast_to(np.float32(0), spec.shape)
    values = tensor.values.reshape(spec.stored_shape).transpose(spec.order)
    return tensor.dequantize(values).astype(np.float32)
