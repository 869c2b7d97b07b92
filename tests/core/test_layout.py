"""The executor's layouts, for a format that has a batch axis before its channels."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxnn.core import AxisOp, Dialect, Graph, Layout, Node, Op
from jaxnn.core.execution import execute, infer_shapes
from tests.oracle import normal


class ChannelsFirst(Dialect):
    name, batch_shape, channel_axis = "nchw", (1,), 1


@dataclass(frozen=True, kw_only=True)
class Mix(Op):
    needs = Layout.BATCH_CHANNELS_LAST

    def __call__(self, weights, x):
        return x @ normal(x.shape[-1], 6)


@dataclass(frozen=True, kw_only=True)
class SumRows(AxisOp):
    def __call__(self, weights, x):
        return jnp.cumsum(x, self.layout.axis(2, x.ndim))


def test_channels_after_a_batch_axis_are_moved_once_each_way():
    ops = Mix(), SumRows(), Mix()
    nodes = tuple(Node(y, op, (x,), (y,)) for op, x, y in zip(ops, "xab", "aby"))
    graph, x = Graph("toy", ChannelsFirst(), nodes, ("x",), ("y",)), normal(2, 3, 4, 5)

    def run(x):
        return execute(graph, {}, {"x": x}, ["y"])[0]

    rows = np.einsum("nchw,cd->ndhw", x, normal(3, 6)).cumsum(2)
    np.testing.assert_allclose(run(x), np.einsum("nchw,cd->ndhw", rows, normal(6, 6)), atol=1e-4)
    assert infer_shapes(graph, {"x": x}, ["y"])["b"] == (2, 6, 4, 5)
    assert [eqn.primitive.name for eqn in jax.make_jaxpr(run)(x).eqns].count("transpose") == 2


@pytest.mark.parametrize("batched", [False, True])
def test_any_layout_converts_to_any_other(batched):
    x, first = normal(*[7] * batched, 2, 3, 4, 5), int(batched)
    held = {
        Layout.FILE: x,
        Layout.CHANNELS_LAST: np.moveaxis(x, first, -1),
        Layout.BATCH_CHANNELS_LAST: np.moveaxis(x, first + 1, -1),
    }
    for layout, array in held.items():
        assert layout.file_shape(array.shape[first:]) == (2, 3, 4, 5)
        assert layout.arrange((2, 3, 4, 5)) == array.shape[first:]
        for other, expected in held.items():
            np.testing.assert_array_equal(layout.convert(array, other, batched=batched), expected)
