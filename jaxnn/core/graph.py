"""The structure of a model: frozen, hashable and free of arrays."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from jaxnn.core.dialect import Dialect
from jaxnn.core.forms import Form
from jaxnn.core.node import Node
from jaxnn.core.tensor import Tensor
from jaxnn.core.weights import NetWeights, WeightSpec
from jaxnn.errors import Error, quoted, suggestion
from jaxnn.layers.shapes import Shape


class Variable(NamedTuple):
    """State that lasts between calls, and the blobs that hold it before and after one."""

    name: str
    first: str
    last: str


class Signature(NamedTuple):
    """An entry point. It gives its own name to each input and output blob."""

    name: str
    position: int
    inputs: tuple[tuple[str, str], ...] = ()
    outputs: tuple[tuple[str, str], ...] = ()


class View(NamedTuple):
    """Marks a graph that has the names and the order of one of its signatures."""

    signature: Signature
    file_inputs: tuple[str, ...]
    file_outputs: tuple[str, ...]


class Tie(NamedTuple):
    """A weight that several subgraphs share. Each of its uses is a layer and a name."""

    owner: tuple[str, str]
    spec: WeightSpec
    borrowers: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Graph:
    """Nodes in an order in which they can run. Each blob has at most one producer."""

    source: str
    """The file that it came from, for messages."""
    dialect: Dialect["Graph"]
    nodes: tuple[Node, ...] = ()
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    input_shapes: tuple[Shape | None, ...] = ()
    metadata: tuple[tuple[str, Hashable], ...] = ()
    origin: Hashable = None
    """What its loader keeps in order to write it back as it was."""
    int8_inputs: frozenset[str] = frozenset()
    """The inputs that held integers before they were cut from their producers."""
    input_types: tuple[tuple[str, Tensor], ...] = ()
    """Those of the inputs that no layer reads."""
    gives_reals: bool = False
    """Whether quantised results are real values even if an input, such as tokens, has integers."""
    state: tuple[Variable, ...] = ()
    signatures: tuple[Signature, ...] = ()
    view: View | None = None
    siblings: tuple["Graph", ...] = ()
    """The file's other entry points. No two of their layers have the same name."""
    ties: tuple[Tie, ...] = ()

    def __hash__(self) -> int:
        # Every jitted call hashes the graph, so this must not walk the nodes.
        return hash((self.source, len(self.nodes), self.inputs, self.outputs))

    @cached_property
    def blobs(self) -> frozenset[str]:
        return frozenset(self.inputs).union(*(node.outputs for node in self.nodes))

    @cached_property
    def every_node(self) -> tuple[Node, ...]:
        """With those of the other entry points."""
        return tuple(node for graph in (self, *self.siblings) for node in graph.nodes)

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        """What a user calls the outputs. In a signature, one may have the name of an input."""
        pairs = self.view.signature.outputs if self.view else ()
        is_current = tuple(blob for _, blob in pairs) == self.outputs
        return tuple(name for name, _ in pairs) if is_current else self.outputs

    def wanted(self, names: Iterable[str]) -> tuple[str, ...]:
        """The blobs that a user means by the names of results."""
        blobs = dict(zip(self.output_names, self.outputs))
        return tuple(blobs.get(name, name) for name in names)

    @cached_property
    def computed(self) -> list[str]:
        """Every blob but the inputs, in the order in which the layers run."""
        return [name for node in self.nodes for name in node.outputs if name not in self.inputs]

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        """What the file says about the types of blobs, for those that it says anything about."""
        return self.dialect.tensors(self)

    def tensor(self, name: str) -> Tensor:
        """A blob's type. Without a declaration, it is float32."""
        return self.tensors.get(name) or Tensor(())

    def form(self, node: Node) -> Form:
        """What a layer does, as far as that is known without any shape."""
        return self.dialect.form(node.op)

    @cached_property
    def is_quantized(self) -> bool:
        return any(self.dialect.quantizer.is_quantized(node.op) for node in self.nodes)

    @cached_property
    def is_rounded(self) -> bool:
        """Whether any layer has integers, if only in its stored weights."""
        return any(self.dialect.quantizer.rounds(node.op) for node in self.nodes)

    @cached_property
    def int8_blobs(self) -> frozenset[str]:
        """The blobs that hold integers themselves, and not the real values that they stand for."""
        return self.dialect.quantizer.int8_blobs(self)

    @property
    def labels(self) -> tuple[str, ...]:
        return dict[str, Any](self.metadata).get("labels", ())

    def with_metadata(self, **items: Hashable) -> Self:
        return replace(self, metadata=tuple((dict(self.metadata) | items).items()))

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        found: dict[str, list[Node]] = {name: [] for name in self.blobs}
        for node in self.nodes:
            for name in node.inputs:
                found[name].append(node)
        return found

    @cached_property
    def caches(self) -> frozenset[str]:
        """The inputs that may be left out."""
        optional = {name for node in self.nodes for name in node.op.optional_inputs(node.inputs)}
        return frozenset(optional.intersection(self.inputs))

    @cached_property
    def deciding(self) -> frozenset[str]:
        """The blobs from whose values a shape or a branch may follow."""
        found: set[str] = set()
        for node in reversed(self.nodes):
            found.update(self.dialect.deciding(node))
            if not found.isdisjoint(node.outputs):
                found.update(node.inputs[: self.form(node).reads])
        return frozenset(found)

    def free_axes(self, name: str) -> tuple[int, ...]:
        """The axes of an input, bar the first, whose declared size of 1 is only a placeholder."""
        sizes = enumerate(zip(self.tensor(name).shape, self.tensor(name).signature))
        return tuple(axis for axis, pair in sizes if axis and pair == (1, -1))

    def check_blobs(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.blobs:
                raise Error(f"there is no blob {name!r}{suggestion(name, self.blobs)}")

    def between(
        self, given: Collection[str], wanted: Collection[str]
    ) -> tuple[tuple[Node, ...], tuple[str, ...]]:
        """The nodes that compute some blobs from others, and the inputs that they need besides."""
        self.check_blobs([*given, *wanted])
        known = set(given)
        pending = set(wanted) - known
        nodes = []
        for node in reversed(self.nodes):
            if not pending.isdisjoint(node.outputs):
                nodes.append(node)
                pending.update(set(node.inputs) - known)
        return tuple(reversed(nodes)), tuple(name for name in self.inputs if name in pending)

    def require(self, missing: Iterable[str], wanted: Collection[str]) -> None:
        """Refuses to go without inputs other than caches."""
        if needed := [name for name in missing if name not in self.caches]:
            raise Error(f"computing {quoted(wanted)} also needs the input {quoted(needed)}")


Model = tuple[Graph, NetWeights]


class Names:
    """Hands out names that are not yet taken.

    >>> names = Names(["conv"])
    >>> names.fresh("conv"), names.fresh("relu"), names.fresh("conv")
    ('conv#2', 'relu', 'conv#3')
    """

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._uses = dict.fromkeys(taken, 1)

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._uses:
            self._uses[stem] += 1
            name = f"{stem}#{self._uses[stem]}"
        self._uses[name] = 1
        return name


def unique_keys(spellings: Iterable[bytes]) -> list[str]:
    """A key for each name. The first use of a name keeps it."""
    texts = [spelling.decode(errors="backslashreplace") for spelling in spellings]
    names, seen, keys = Names(texts), set(), []
    for text in texts:
        keys.append(names.fresh(text) if text in seen else text)
        seen.add(text)
    return keys
