"""Blobs from another model, or recorded in the original framework, matched with the net's."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxnn.core import Graph
from jaxnn.data.arrays import as_numbers, layouts
from jaxnn.errors import Error, located, quoted
from jaxnn.inspection.verification.differences import relative_error
from jaxnn.inspection.verification.inputs import given_feeds
from jaxnn.inspection.verification.layerwise import end_to_end
from jaxnn.inspection.verification.reference import Blobs, Reference
from jaxnn.net import Net, unpack


def recorded_inputs(graph: Graph, recorded: Mapping[str, Any]) -> dict[str, Any]:
    if missing := [n for n in graph.inputs if n not in recorded and n not in graph.caches]:
        raise Error(
            f"needs the input that the activations came from: give it, or store it among them as "
            f"{quoted(missing)}"
        )
    return {name: recorded[name] for name in graph.inputs if name in recorded}


def from_recording(
    graph: Graph, title: str, recorded: Mapping[str, Any], feeds: Blobs, ours: Blobs
) -> Reference:
    """An array goes by the name of a blob, of a layer, or as `arr_0` for the first output."""
    meanings = {f"arr_{index}": name for index, name in enumerate(graph.outputs)}
    meanings |= {node.name: node.outputs[0] for node in graph.nodes if node.outputs}
    meanings |= {name: name for name in graph.blobs}
    keys = {meanings[key]: key for key in recorded if key in meanings}
    keys |= {key: key for key in recorded if key in graph.blobs}
    theirs = {
        name: graph.tensor(name).dequantize(as_numbers(key, recorded[key]))
        for name, key in keys.items()
    }
    if ours.keys().isdisjoint(theirs):
        raise Error(
            f"has no computed blob in common with {title} ({quoted(recorded) or 'empty'}): "
            f"name the arrays as its blobs or layers, such as {quoted(graph.outputs)}"
        )
    reference = _laid_out(title, theirs, ours, may_move=True)
    if unused := [key for key in recorded if key not in keys.values()]:
        reference.notes.append(f"No blob or layer goes with {quoted(unused)} of {title}.")
    for name, x in _laid_out(title, theirs, feeds, may_move=True).blobs.items():
        if (error := relative_error(feeds[name], x)) > 1e-6:
            reference.notes.append(f"The input {name!r} is {error:.1e} from that in {title}.")
    return reference


def from_model(graph: Graph, other: Net, feeds: Blobs, ours: Blobs) -> Reference:
    """Runs the other in jaxnn. Inputs and outputs whose names differ go by their position."""
    theirs, weights = unpack(other)
    title, notes = theirs.source, []
    inputs = _paired(graph.inputs, theirs.inputs)
    outputs = _paired(graph.outputs, theirs.outputs)
    pairs = {name: name for name in theirs.computed} | outputs
    if ours.keys().isdisjoint(pairs):
        raise Error(f"has no blob name in common with {title}, nor as many outputs")
    with located(title):
        given = {inputs[name]: x for name, x in feeds.items() if name in inputs}
        blobs = end_to_end(theirs, weights, given_feeds(theirs, [given])[0])
    if renamed := [f"{a!r} with {b!r}" for a, b in outputs.items() if a != b]:
        notes.append(f"Outputs are compared by position: {', '.join(renamed)}.")
    found = {name: blobs[key] for name, key in pairs.items() if key in blobs}
    reference = _laid_out(title, found, ours, may_move=graph.dialect != theirs.dialect)
    reference.notes += notes
    return reference


def _paired(ours: Sequence[str], theirs: Sequence[str]) -> dict[str, str]:
    common = {name: name for name in ours if name in theirs}
    rests = [[name for name in side if name not in common] for side in (ours, theirs)]
    return common | (dict(zip(*rests)) if len(ours) == len(theirs) else {})


def _laid_out(title: str, theirs: Blobs, ours: Blobs, *, may_move: bool) -> Reference:
    """Where several layouts give the right shape, the values decide."""
    blobs, moved = {}, []
    for name in filter(theirs.__contains__, ours):
        options = layouts(theirs[name], ours[name].shape)
        fitting = options[False] + options[True] * may_move
        if not fitting:
            blobs[name] = theirs[name]
            continue
        best = int(np.argmin([relative_error(ours[name], x) for x in fitting]))
        blobs[name] = fitting[best]
        if best >= len(options[False]):
            moved.append(name)
    note = f"The channels of {quoted(moved, 4)} are at the other end in {title}, and were moved."
    return Reference(title, blobs, [note] if moved else [])
