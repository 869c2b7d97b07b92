"""The peak of live blobs, and the order of layers that lowers it."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import jaxnn
from jaxnn.inspection.summary.tracing import trace
from jaxnn.passes.memory import memory, reordered
from tests.litert import Model, T, const, run_litert
from tests.ops.tflite_cases import Draw
from tests.oracle import assert_close, normal, run_ncnn, write_model

pytestmark = pytest.mark.usefixtures("_quick_compiles")

BRANCHES = [
    "Input x 0 1 x 0=4",
    "Split split 1 2 x left right",
    "InnerProduct a 1 1 left a 0=100 2=400",
    "InnerProduct b 1 1 right b 0=90 2=360",
    "InnerProduct y 1 1 a y 0=2 2=200",
    "InnerProduct z 1 1 b z 0=3 2=270",
]


def test_optimize_finishes_one_branch_before_the_other_and_keeps_the_outputs(tmp_path):
    net = jaxnn.load(write_model(tmp_path, *BRANCHES), seed=0)
    assert net.summary().memory == (4 * (4 + 100 + 90), "peak of live blobs", ())
    jaxnn.save(jaxnn.optimize(net), path := tmp_path / "less.param")
    assert jaxnn.summarize(path).memory.bytes == 4 * (4 + 100 + 2)
    assert jaxnn.load(path).outputs == ("y", "z")
    for actual, expected in zip(run_ncnn(path, {"x": normal(4)}, ["y", "z"]), net(normal(4))):
        assert_close(actual, expected)


def test_without_a_shape_the_peak_is_unknown(tmp_path):
    net = jaxnn.load(write_model(tmp_path, "Input x 0 1 x", "ReLU y 1 1 x y"))
    assert (net.summary().memory.bytes, net.summary((5,)).memory.bytes) == (None, 40)


@pytest.mark.parametrize("suffix", ["param", "onnx"])
def test_integers_between_quantised_layers_take_a_byte_each(suffix, tmp_path):
    lines = (
        "Input x 0 1 x 0=8 1=8 2=1",
        *(
            f"Convolution {y} 1 1 {x} {y} 0={n} 1=1 6={n * m} 9=1"
            for x, y, m, n in [("x", "a", 1, 64), ("a", "b", 64, 64), ("b", "y", 64, 1)]
        ),
    )
    jaxnn.save(jaxnn.load(write_model(tmp_path, *lines), seed=0), path := tmp_path / f"m.{suffix}")
    net = jaxnn.load(path)
    int8 = jaxnn.quantize(net, [normal(*net.input_shapes[0])])
    assert [each.summary().memory.bytes for each in (net, int8)] == [8 * 64 * 64, 2 * 64 * 64]


@pytest.mark.parametrize("seed", range(10))
def test_a_small_graph_gets_the_best_of_all_orders(seed, tmp_path):
    rng, lines = np.random.default_rng(seed), ["Input 0 0 1 0"]
    for index in range(1, 7):
        sources = rng.choice(index, min(index, rng.integers(1, 3)), replace=False)
        lines.append(f"Concat {index} {len(sources)} 1 {' '.join(map(str, sources))} {index}")
    graph = jaxnn.files.read_graph(write_model(tmp_path, *lines))
    shapes = {name: (int(rng.integers(1, 100)),) for name in sorted(graph.blobs)}

    def is_valid(nodes):
        places = {node.name: index for index, node in enumerate(nodes)}
        ends = [places[name] for name in graph.outputs]
        is_sorted = all(places[x] < places[node.name] for node in nodes for x in node.inputs)
        return is_sorted and ends == sorted(ends)

    orders = ((graph.nodes[0], *rest) for rest in itertools.permutations(graph.nodes[1:]))
    best = min(memory(replace(graph, nodes=x), shapes).bytes for x in filter(is_valid, orders))
    assert is_valid((found := reordered(graph, shapes)).nodes)
    assert memory(found, shapes).bytes == best


def test_a_quantised_net_is_reordered_for_a_smaller_arena(tmp_path):
    d, model = Draw("branches", "int8", 0), Model()
    x, wide, narrow = d.x(1, 4), [d.y(), d.y()], [d.y(), d.y()]
    for y in wide:
        model.add("TILE", [x, const([2000, 1])], [y])
    for source, y in zip(wide, narrow):
        model.add("REDUCE_MAX", [source, const([0])], [y], "Reducer")
    net = jaxnn.load(model.add("ADD", narrow, [d.y(8)], "Add").write(tmp_path / "a.tflite"))
    jaxnn.save(jaxnn.optimize(net), path := tmp_path / "b.tflite")
    assert jaxnn.summarize(path).memory.bytes < net.summary().memory.bytes - 7000
    np.testing.assert_array_equal(run_litert(path.read_bytes(), model.feeds)[0], net(*model.feeds))


def test_a_variable_is_still_read_before_it_is_assigned(tmp_path):
    handle, old, x, y = T(np.int32(0), type="RESOURCE"), *(T(normal(4000)) for _ in range(3))
    model = Model().add("VAR_HANDLE", [], [handle], "VarHandle", sharedName="v")
    model.add("READ_VARIABLE", [handle], [old]).add("ASSIGN_VARIABLE", [handle, x], [])
    graph = jaxnn.load(model.add("RELU", [old], [y]).write(tmp_path / "a.tflite")).graph
    kinds = [node.op.kind for node in reordered(graph, trace(graph, ()).shapes).nodes]
    assert kinds.index("READ_VARIABLE") < kinds.index("ASSIGN_VARIABLE")
