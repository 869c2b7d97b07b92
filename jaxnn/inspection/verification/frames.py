"""Verifying a model with state on a stream. Both sides run through the frames before the last."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxnn.core import Graph, NetWeights, calling, state
from jaxnn.inspection.verification.differences import problem, relative_error
from jaxnn.inspection.verification.inputs import given_feeds
from jaxnn.inspection.verification.reference import Blobs, Reference
from jaxnn.inspection.verification.report import Comparison


def frames_of(graph: Graph, inputs: Sequence[Any]) -> list[Blobs]:
    """The feeds of each frame, if the inputs are a stream."""
    if not inputs or not graph.dialect.with_state(graph).state:
        return []
    stacked: Any = state.as_frames(graph, calling.bind(graph, inputs)) or {}
    rows = zip(*stacked.values())
    return [given_feeds(graph, [dict(zip(stacked, row))])[0] for row in rows]


def after_frames(
    graph: Graph, weights: NetWeights, frames: Sequence[Blobs], last: Blobs
) -> tuple[Graph, Blobs, Blobs]:
    """The graph and the feeds that go on from some frames, and the outputs in those."""
    if not frames:
        return graph, last, {}

    @jax.jit
    def run(weights: NetWeights, stacked: Any) -> Any:
        return jax.lax.scan(
            partial(state.step, graph, weights), state.initial(graph, weights), stacked
        )

    now, ys = jax.device_get(run(weights, jax.tree.map(lambda *xs: np.stack(xs), *frames)))
    explicit = graph.dialect.with_state(graph)
    outputs = {name: graph.tensor(name).dequantize(y) for name, y in zip(graph.outputs, ys)}
    return explicit, last | {v.first: now[v.name] for v in explicit.state}, outputs


def earlier_outputs(
    graph: Graph, ours: Blobs, reference: Reference, tolerance: float
) -> Iterator[Comparison]:
    for node in graph.nodes:
        for name in filter(reference.earlier.__contains__, node.outputs):
            pair = ours[name], reference.earlier[name]
            yield Comparison(
                f"{name} in the earlier frames",
                node.name,
                node.op.kind,
                ours[name].shape,
                error=relative_error(*pair),
                end_to_end=relative_error(*pair),
                problem=problem(graph, name, *pair, tolerance, reference.exact),
                is_output=True,
            )
