"""A file's entry points, each as a graph with the names that its signature gives."""

from dataclasses import replace
from functools import lru_cache

from jaxnn.core.builder import map_nodes
from jaxnn.core.graph import Graph, Names, Signature, Variable, View
from jaxnn.errors import Error, quoted


def names(graph: Graph) -> tuple[str, ...]:
    """In the file's order."""
    every = (s for entry in (graph, *graph.siblings) for s in entry.signatures)
    return tuple(s.name for s in sorted(every, key=lambda s: s.position))


def other_names(graph: Graph) -> list[str]:
    return [signature.name for entry in graph.siblings for signature in entry.signatures]


def current(graph: Graph, signature: Signature) -> Signature:
    """With the inputs and outputs that the graph has now. New ones go by their blob's name."""

    def side(
        pairs: tuple[tuple[str, str], ...], blobs: tuple[str, ...]
    ) -> tuple[tuple[str, str], ...]:
        present, named = set(blobs), {blob for _, blob in pairs}
        kept = (pair for pair in pairs if pair[1] in present)
        return *kept, *((blob, blob) for blob in dict.fromkeys(blobs) if blob not in named)

    inputs, outputs = side(signature.inputs, graph.inputs), side(signature.outputs, graph.outputs)
    return signature._replace(inputs=inputs, outputs=outputs)


def file_ends(graph: Graph) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The inputs and the outputs in the file's order, which a signature may have changed."""
    inputs, outputs = graph.view[1:] if graph.view else ((), ())
    return (
        inputs if set(inputs) == set(graph.inputs) else graph.inputs,
        outputs if set(outputs) == set(graph.outputs) else graph.outputs,
    )


def alone(graph: Graph) -> Graph:
    """Without the file's other entry points."""
    return replace(graph, siblings=())


@lru_cache(maxsize=16)  # `jit` recognises the same graph at once, but walks one that is only equal.
def select(graph: Graph, name: str) -> Graph:
    """The entry point of that name, with the others as its siblings."""
    entries = [replace(graph, siblings=(), ties=()), *graph.siblings]
    for index, entry in enumerate(entries):
        for signature in entry.signatures:
            if signature.name == name:
                others = (*entries[:index], *entries[index + 1 :])
                view = _as_named(entry, current(entry, signature))
                return replace(view, siblings=others, ties=graph.ties)
    known = f", only {quoted(names(graph), 100)}" if names(graph) else ", nor any other"
    raise Error(f"has no signature {name!r}{known}")


def _as_named(graph: Graph, signature: Signature) -> Graph:
    new: dict[str, str] = {}
    for name, blob in (*signature.inputs, *signature.outputs):
        if blob not in new and name not in new.values():
            new[blob] = name
    taken = Names([*graph.blobs, *new.values()])
    new |= {n: taken.fresh(n) for n in list(new.values()) if n in graph.blobs and n not in new}

    def renamed(blobs: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(new.get(blob, blob) for blob in blobs)

    def following(old: Signature) -> Signature:
        sides = (tuple((n, new.get(blob, blob)) for n, blob in side) for side in old[2:])
        return Signature(old.name, old.position, *sides)

    inputs = tuple(dict.fromkeys(blob for _, blob in signature.inputs))
    shapes = dict(zip(graph.inputs, graph.input_shapes))
    return map_nodes(
        graph,
        lambda node: node.renamed(new, new),
        inputs=renamed(inputs),
        outputs=renamed(tuple(blob for _, blob in signature.outputs)),
        input_shapes=tuple(shapes[blob] for blob in inputs),
        input_types=tuple((new.get(blob, blob), tensor) for blob, tensor in graph.input_types),
        state=tuple(Variable(v.name, *renamed((v.first, v.last))) for v in graph.state),
        signatures=tuple(map(following, graph.signatures)),
        view=View(following(signature), *map(renamed, file_ends(graph))),
    )
