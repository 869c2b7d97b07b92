"""Loops in each of their forms, and the limits on subgraphs."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxnn
from jaxnn.errors import Limit
from tests.litert import Model, T, assert_same_outputs, const, run_litert
from tests.ops.tflite_cases import Draw, draw, rare
from tests.oracle import assert_close, normal

pytestmark = pytest.mark.usefixtures("_quick_compiles")


def test_a_counted_loop_is_a_scan_whose_weights_train(tmp_path):
    model = draw("WHILE", "float32", 0)
    net = jaxnn.load(model.write(tmp_path / "a.tflite"))
    program = str(jax.make_jaxpr(net)(*model.feeds))
    assert "scan" in program
    assert "while" not in program
    assert sorted(x.shape for x in jax.tree.leaves(nnx.state(net, nnx.Param))) == [(3,), (3, 3)]


def test_a_loop_runs_as_often_as_an_input_says(tmp_path):
    model = rare.loop(Draw("WHILE", "float32", 0), count=T(np.int32(0)))
    net = jaxnn.load(path := model.write(tmp_path / "a.tflite"))
    for count in (0, 1, 6):
        feeds = [np.int32(count), model.feeds[1]]
        assert_same_outputs(net(*feeds), run_litert(path.read_bytes(), feeds))


def test_a_loop_whose_shapes_grow_is_unrolled(tmp_path):
    model, (i, j, k), (x, y, z) = (
        Model(),
        (T(np.int32(0)) for _ in "ijk"),
        (T(normal(2)) for _ in "xyz"),
    )
    cond = Model(model).add("LESS", [i, const(3)], [T(np.array(True))]).ends([i, x])
    body = Model(model).add("ADD", [i, const(1)], [j], "Add").add("SIN", [x], [y])
    body.add("CONCATENATION", [x, y], [z], "Concatenation").ends([i, x], [j, z])
    model.add(
        "WHILE",
        [const(0), x],
        [k, y],
        "While",
        condSubgraphIndex=cond.number,
        bodySubgraphIndex=body.number,
    )
    net = jaxnn.load(path := model.ends(outputs=[y]).write(tmp_path / "a.tflite"))
    assert_same_outputs(net(x.values), run_litert(path.read_bytes(), [x.values]))

    def doubled(x):
        for _ in range(3):
            x = jax.numpy.append(x, jax.numpy.sin(x))
        return x.sum()

    assert_close(jax.grad(lambda x: net(x).sum())(x.values), jax.grad(doubled)(x.values))


def test_a_loop_can_count_in_floats(tmp_path):
    model, (i, j, k), (x, y) = (
        Model(),
        (T(np.float32(0)) for _ in "ijk"),
        (T(normal(2)) for _ in "xy"),
    )
    cond = Model(model).add("LESS", [i, const(2, "float32")], [T(np.array(True))]).ends([i, x])
    body = Model(model).add("ADD", [i, const(0.5, "float32")], [j], "Add").add("SIN", [x], [y])
    body.ends([i, x], [j, y])
    subgraphs = {"condSubgraphIndex": cond.number, "bodySubgraphIndex": body.number}
    model.add("WHILE", [const(0, "float32"), x], [k, y], "While", **subgraphs)
    net = jaxnn.load(path := model.write(tmp_path / "a.tflite"))
    assert_same_outputs(net(x.values), run_litert(path.read_bytes(), [x.values]))
    assert net(x.values)[0] == 2


def test_a_loop_without_end_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(Limit.ITERATIONS, "most", 100)
    model = rare.loop(Draw("WHILE", "float32", 0), count=const(2**31 - 1))
    with pytest.raises(jaxnn.Error, match="does not end within the limit of 100"):
        jaxnn.load(model.write(tmp_path / "a.tflite"))(*model.feeds)


def nested(depth, calls=1):
    """Each subgraph calls the next, so many times."""
    models = [first := Model(), *(Model(first) for _ in range(depth))]
    for model in models[:-1]:
        x = T(normal(2))
        for _ in range(calls):
            model.add(
                "STABLEHLO_COMPOSITE",
                [x],
                [x := T(normal(2))],
                "StableHLOComposite",
                name="next",
                decompositionSubgraphIndex=model.number + 1,
            )
    models[-1].add("NEG", [T(normal(2))], [T(normal(2))])
    return first


def test_nesting_has_a_limit_and_no_subgraph_calls_itself(tmp_path):
    path, x = tmp_path / "a.tflite", normal(2)
    assert_close(jaxnn.load(nested(Limit.NESTING.most).write(path))(x), -x)
    with pytest.raises(jaxnn.Error, match="17 levels of subgraphs, but the limit is 16"):
        jaxnn.load(nested(Limit.NESTING.most + 1).write(path))
    with pytest.raises(jaxnn.Error, match="layers, but the limit"):
        jaxnn.load(nested(12, calls=4).write(path))
    model = nested(3)
    model.model.subgraphs[2].operators[0].builtinOptions2.decompositionSubgraphIndex = 1
    with pytest.raises(jaxnn.Error, match="number 1, that calls itself"):
        jaxnn.load(model.write(path))
