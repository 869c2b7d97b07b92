"""Graphs that no file had: built from keyword arguments, rewritten, and written for a runtime."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest

import jaxnn
from jaxnn.core import Builder, Graph, Tensor, map_nodes, rewrite
from jaxnn.formats.ncnn import NCNN
from jaxnn.formats.tflite import TFLITE
from jaxnn.net import unpack
from jaxnn.ops.ncnn.activation import Activation, ReLU
from jaxnn.ops.ncnn.convolution import Convolution
from jaxnn.ops.tflite import OPERATORS
from tests.litert import OpResolverType, run_litert
from tests.ops.tflite_cases import CASES, draw, rare
from tests.oracle import assert_close, normal, run_ncnn


def test_a_built_ncnn_graph_runs_in_ncnn(tmp_path):
    builder = Builder(Graph("built", NCNN, inputs=("x",), input_shapes=((3, 6, 6),)))
    op = Convolution.of(
        num_output=4, kernel_w=3, weight_data_size=108, activation_type=Activation.RELU
    )
    outputs = builder.add(op, "x", weights={"weight": normal(3, 3, 3, 4)})
    net, x = jaxnn.Net(*builder.finish(outputs=outputs)), normal(3, 6, 6)
    jaxnn.save(net, tmp_path / "built.param")
    assert_close(net(x), *run_ncnn(tmp_path / "built.param", {"x": x}, outputs))


def test_a_built_tflite_graph_runs_in_litert(tmp_path):
    builder = Builder(Graph("built", TFLITE, inputs=("x",), input_shapes=((1, 5),)))
    kernel, x = normal(2, 5), normal(1, 5)
    op = OPERATORS["FULLY_CONNECTED"].of(Tensor((1, 5)), kernel, fused_activation_function=1)
    outputs = builder.add(op, "x", name="dense", weights={"weight": kernel.T})
    jaxnn.save(jaxnn.Net(*builder.finish(outputs=outputs)), path := tmp_path / "built.tflite")
    assert_close(*run_litert(path.read_bytes(), [x]), np.maximum(x @ kernel.T, 0))
    assert jaxnn.load(path).outputs == ("dense",)


@pytest.mark.parametrize(("kind", "dtype"), CASES)
def test_an_operator_is_written_without_anything_that_its_file_had(kind, dtype, tmp_path):
    model = draw(kind, dtype, 0)
    original = model.write(path := tmp_path / "model.tflite").read_bytes()
    graph, weights = unpack(jaxnn.load(path))
    unread = map_nodes(graph, lambda node: replace(node, origin=None), origin=None)
    jaxnn.save(jaxnn.Net(unread, weights), path)
    oracle = rare.ORACLES.get(kind, OpResolverType.BUILTIN_REF)
    ours, theirs = (run_litert(data, model.feeds, oracle) for data in (path.read_bytes(), original))
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def test_an_unknown_parameter_is_named():
    with pytest.raises(jaxnn.Error, match="ReLU has no parameter 'alpha'"):
        ReLU.of(alpha=0.1)


def test_a_rewrite_drops_the_weights_of_what_it_removes(net):
    def without_norm(_, node):
        return None if node.name == "norm" else node.renamed({"norm": "conv1"})

    graph, weights = rewrite(*unpack(net), without_norm)
    assert set(weights) == set(net.weights) - {"norm"}
    assert jaxnn.Net(graph, weights)(normal(3, 8, 8)).shape == (5,)


def test_a_copied_graph_has_the_same_dialect(net):
    graph = net.graph
    assert copy.deepcopy(graph) == pickle.loads(pickle.dumps(graph)) == graph
    assert graph.dialect == NCNN != TFLITE
